#pragma once

#include <algorithm>
#include <cstddef>
#include <string>

#include <sys/resource.h>

#include <tutti/bootstrap/job_key.hpp>
#include <tutti/bootstrap/store_client.hpp>
#include <tutti/os/backoff.hpp>

// Where the store of a job's rendezvous listens, and how ranks reach it.
namespace tutti::detail {

/// How long a store that is running may take to reply.
inline constexpr Milliseconds store_reply_timeout{5000};

/// The last line of a timeout's message, if the address may be the cause.
[[gnu::cold]] inline std::string address_hint(const JobConfig& job) {
  if (job.threads == JobConfig::Threads::yes) {
    return text(
        {"\n  with Options::rank and no port, the ranks are the threads of this process that give the name ",
         in_quotes(job.name), "; for a world of several processes, set Options::port or MASTER_PORT"});
  }
  if (!job.kept_to_loopback) return {};
  return text({"\n  ", job.address_source, " is a loopback address, which no other machine can reach; ",
               "give all machines the name or address of rank 0's"});
}

/// The end of a message about a rank that is taken.
inline const char* two_sets_hint(const JobConfig& job) {
  return job.threads == JobConfig::Threads::no
             ? ""
             : "; sets of threads that start at the same time need an Options::name each, or tutti::init_all";
}

/// A one-machine job uses loopback, whatever name it has for the machine.
[[gnu::cold]] inline Endpoint store_endpoint(const JobConfig& job) {
  const Endpoint& master = job.master;
  const bool as_given = master.is_unix || job.uses_agent_store || job.one_machine != true ||
                        (master.is_loopback() && master.host != "localhost");
  return as_given ? master : Endpoint{"127.0.0.1", master.port};
}

/// Rank 0's listening socket.
[[gnu::cold]] inline Descriptor listen_for_ranks(const JobConfig& job, const Site& site) {
  // One descriptor for each rank can be more than the usual soft limit.
  rlimit files{};
  if (::getrlimit(RLIMIT_NOFILE, &files) == 0 && files.rlim_cur < to_size(job.size) + 512) {
    files.rlim_cur = std::min<rlim_t>(files.rlim_max, to_size(job.size) + 1024);
    ::setrlimit(RLIMIT_NOFILE, &files);
    if (constexpr std::size_t spare = 16; files.rlim_max < to_size(job.size) + spare) {
      fail_rendezvous(job, site, ErrorKind::backend,
                      {"rank 0 needs ", to_size(job.size) + spare, " open files to meet ", job.size,
                       " ranks, but its hard limit is ", files.rlim_max, "; raise it (ulimit -Hn)"});
    }
  }
  // Across machines it listens everywhere, as rank 0's own name often resolves to loopback.
  const Endpoint at = job.one_machine == true ? store_endpoint(job) : Endpoint{"::", job.master.port};
  Descriptor listener = listen_at(at);
  if (!listener && errno == EADDRINUSE) {
    fail_rendezvous(job, site, ErrorKind::argument,
                    {at.is_unix ? at.label() : text({job.port_source, " ", at.port}),
                     " is taken, by another program or by a second process whose ", job.rank_source, " is 0",
                     two_sets_hint(job)});
  }
  if (!listener) raise_errno({"listen on ", at.label()});
  return listener;
}

/// One attempt. The client's status says how it went.
[[gnu::cold]] inline StoreClient try_connect_to_store(const JobConfig& job, const Key& key,
                                                      const Deadline& deadline) {
  StoreClient store{store_endpoint(job), deadline};
  if (!job.uses_agent_store) {
    store.begin_auth(key);
    store.until(deadline.or_after(store_reply_timeout)).finish_auth();
  }
  store.until(Deadline{store_reply_timeout});
  return store;
}

/// Tries until the store is there, as ranks start in any order.
[[gnu::cold]] inline StoreClient connect_to_store(const JobConfig& job, const JobKey& key,
                                                  const Deadline& deadline, const Site& site) {
  using Status = StoreClient::Status;
  int hang_ups = 0;
  for (Backoff backoff{Milliseconds{100}};; backoff.pause()) {
    StoreClient store = try_connect_to_store(job, key.key, deadline);
    if (store.is_open()) return store;
    if (store.status() == Status::wrong_key) {
      fail_rendezvous(job, site, ErrorKind::argument,
                      {"the job at ", job.master.label(),
                       " has another key than this rank; if it is not this rank's job, choose another ",
                       job.master.is_unix ? "TUTTI_JOB_ID" : job.port_source, key.advice(job)});
    }
    // A store that is closing hangs up too, but only once.
    hang_ups = store.status() == Status::closed ? hang_ups + 1 : 0;
    if (store.status() == Status::foreign || hang_ups > 30 ||
        (store.socket() && store.status() == Status::timed_out && !deadline.passed())) {
      fail_rendezvous(
          job, site, ErrorKind::argument,
          {"what listens at ", job.master.label(), " is not a tutti job; choose another ", job.port_source});
    }
    if (deadline.passed()) {
      const char* error = ResolvedAddresses{store_endpoint(job)}.error();
      fail_rendezvous(job, site, ErrorKind::timeout,
                      {"rank 0 did not answer at ", job.master.label(), " within ", to_text(job.timeout),
                       error == nullptr ? "" : text({"; ", job.address_source, " does not resolve: ", error}),
                       address_hint(job)});
    }
  }
}

}  // namespace tutti::detail
