#pragma once

#include <cstdlib>
#include <string>

#include <tutti/bootstrap/job_config.hpp>
#include <tutti/bootstrap/key_file.hpp>
#include <tutti/bootstrap/store_protocol.hpp>

namespace tutti::detail {

/// The key that admits a rank to its job.
struct JobKey {
  Key key;
  std::string source;  ///< the option, variable or file, for messages

  /// From the first source that there is. The ranks of a job agree, as they have the same sources.
  [[gnu::cold]] static JobKey find(const JobConfig& job, const Site& site) try {
    if (!job.token.empty()) return from_token(job.token, "Options::token");
    if (const auto token = env_nonempty("TUTTI_TOKEN")) return from_token(*token, "TUTTI_TOKEN");
    if (env_flag("TUTTI_TRUST_NETWORK")) return {Key{""}, "TUTTI_TRUST_NETWORK"};
    // The kernel says who is at the other end, except where a user namespace shows everyone as nobody.
    if (constexpr uid_t nobody = 65'534; job.master.is_unix && ::geteuid() != nobody)
      return {Key{""}, "no setting"};
    // Open MPI 4's mpirun makes this random. Elsewhere, MPI_Init derives it from the job's number.
    if (const auto random = env_string("OMPI_MCA_orte_precondition_transports");
        random && env_string("OMPI_MCA_orte_launch") &&
        env_string("OMPI_COMM_WORLD_SIZE") == text({job.size}))
      return from_token(*random, "mpirun");
    return from_file();
  } catch (const ArgumentError& error) {
    fail_rendezvous(job, site, ErrorKind::argument, {reason_of(error)});
  }

  /// The end of a message about ranks whose keys differ.
  [[nodiscard, gnu::cold]] std::string advice(const JobConfig& job) const {
    const bool has_remote_host = job.one_machine != true && !job.master.host.empty();
    const bool is_ipv6 = job.master.host.find(':') != std::string::npos;
    return text(
        {"\n  rank ", job.rank, " has its key from ", source,
         ". To give all ranks the same one, make it once and pass it to each:",
         "\n    export TUTTI_TOKEN=$(openssl rand -hex 32)",
         source.ends_with(key_file_name) && has_remote_host
             ? text({"\n  or, where machines share no home folder, copy the file to each:\n    scp -p ",
                     is_ipv6 ? "[" : "", job.master.host, is_ipv6 ? "]:" : ":", key_file_name, " ~/"})
             : ""});
  }

  /// Why this rank cannot read what rank 0 has sealed.
  [[nodiscard, gnu::cold]] std::string difference_from_root(const JobConfig& job) const {
    return text({"rank ", job.rank, " has another key than rank 0", advice(job)});
  }

 private:
  [[gnu::cold]] static JobKey from_token(std::string_view token, const char* source) {
    if (token.size() > max_key_bytes)
      raise(ErrorKind::argument, {source, " is longer than ", max_key_bytes, " bytes"});
    return {Key{token}, source};
  }

  /// A cluster's machines share the home folder. Without one to write to, one machine's ranks share the
  /// temporary folder.
  [[gnu::cold]] static JobKey from_file() {
    const std::string home = home_folder();
    const char* temporary = std::getenv("TMPDIR");
    if (temporary == nullptr || temporary[0] == '\0') temporary = "/tmp";
    std::string path = text({home, "/", key_file_name});
    std::string secret = home.empty() ? "" : read_key_file(home.c_str(), path.c_str());
    if (secret.empty()) {
      path.clear();
      append(path, {temporary, "/", key_file_name, "-", ::geteuid()});
      secret += read_key_file(temporary, path.c_str());
    }
    if (!secret.empty()) return {Key{secret}, path};
    raise(ErrorKind::argument,
          {"no key file can be made in ", in_quotes(home), " or ", in_quotes(temporary),
           ". Make a key once, and pass it to all ranks:\n    export TUTTI_TOKEN=$(openssl rand -hex 32)"});
  }
};

}  // namespace tutti::detail
