#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include <tutti/bootstrap/job_key.hpp>
#include <tutti/bootstrap/peer_info.hpp>
#include <tutti/bootstrap/process_ranks.hpp>

// Whoever can reach a store may read and write it, so a rendezvous seals three things with the job's key.
//
// Rank 0 publishes the job's identity, which has a fresh nonce. A rank that finds the job to be its own
// answers with its PeerInfo, which has a nonce too. Rank 0 then publishes the peer table. The last two are
// sealed for rank 0's nonce, and a rank looks for its own in the table, so nothing from an earlier rendezvous
// is accepted.
namespace tutti::detail {

struct JobIdentity {
  std::uint64_t nonce = 0;
  std::uint64_t process = 0;  ///< of rank 0
  int size = 0;
  JobId job_id{};
  std::string name{};

  [[gnu::cold]] static JobIdentity of(const JobConfig& job) {
    return {random_u64(), process_id(), job.size, job.job_id, job.name};
  }

  [[nodiscard, gnu::cold]] std::string seal(const Key& key) const {
    std::string bytes = text({bytes_of(nonce), bytes_of(process), bytes_of(size)});
    put_string(bytes, job_id.name);
    bytes += job_id.is_on_all_ranks ? '\1' : '\0';
    return key.seal("identity", bytes += name);
  }

  [[gnu::cold]] static std::optional<JobIdentity> unseal(const Key& key, std::string_view sealed) {
    const std::optional<std::string> bytes = key.unseal("identity", sealed);
    if (!bytes) return std::nullopt;
    ByteReader in{*bytes};
    return JobIdentity{in.take<std::uint64_t>(),
                       in.take<std::uint64_t>(),
                       in.take<int>(),
                       {std::string{in.take_string(bytes->size())}, in.take<char>() != 0},
                       std::string{in.rest()}};
  }

  /// Why a rank of `job` does not belong here. Empty if it does.
  [[nodiscard, gnu::cold]] std::string difference_from(const JobConfig& job) const {
    if (job_id.excludes(job.job_id)) {
      const auto describe = [](const JobId& id) { return id.name.empty() ? "a job with no id" : "the job "; };
      return text({"rank ", job.rank, " is of ", describe(job.job_id), job.job_id.name, ", but rank 0 is of ",
                   describe(job_id), job_id.name,
                   "; give each job a port of its own or, if they are meant to be one, ",
                   "all ranks the same TUTTI_JOB_ID"});
    }
    if (name != job.name && process == process_id()) {
      return text({"rank ", job.rank, " of ", in_quotes(job.name), " has found rank 0 of ", in_quotes(name),
                   " in its process; give each set of threads a port of its own, or use tutti::init_all"});
    }
    if (size != job.size)
      return text({job.size_source, " is ", job.size, " on rank ", job.rank, ", but ", size, " on rank 0"});
    return {};
  }

  /// The contexts of the other two sealed messages.
  [[nodiscard, gnu::cold]] std::string peer_context(int rank) const {
    return text({"peer ", nonce, " ", rank});
  }
  [[nodiscard, gnu::cold]] std::string table_context() const { return text({"table ", nonce}); }
};

}  // namespace tutti::detail
