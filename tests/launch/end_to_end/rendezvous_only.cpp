// A rank that only takes part in the rendezvous, and checks the result.
#include <cstdio>
#include <exception>

#include <tutti/bootstrap/rendezvous.hpp>

using namespace tutti::detail;

int main() try {
  const JobConfig job{tutti::Options{}};
  const RendezvousResult rendezvous =
      run_rendezvous(job, {.store_port = job.rank}, text({"from ", job.rank}), tutti::Site::current());
  for (int rank = 0; rank < job.size; ++rank) {
    if (rendezvous.peers.at(to_size(rank)).store_port != rank)
      raise(ErrorKind::mismatch, {"peer ", rank, " has another's PeerInfo"});
  }
  std::printf("rank %d of %d has the payload %s, and finds the first at %s and the last at %s\n", job.rank,
              job.size, rendezvous.root_payload.c_str(), rendezvous.peers.front().host,
              rendezvous.peers.back().host);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
