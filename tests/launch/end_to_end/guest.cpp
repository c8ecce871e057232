// A rank that only goes to the meeting, and checks what it learns there.
#include <cstdio>
#include <exception>

#include <tutti/bootstrap/rendezvous.hpp>

using namespace tutti::detail;

int main() try {
  const JobConfig job{tutti::Options{}};
  const RendezvousResult rendezvous =
      Rendezvous{job, tutti::Site::current()}.meet({.store_port = job.rank}, text({"from ", job.rank}));
  for (int rank = 0; rank < job.size; ++rank) {
    if (rendezvous.peers.at(to_size(rank)).store_port != rank)
      raise(Fault::mismatch, {"card ", rank, " is another's"});
  }
  std::printf("rank %d of %d has a gift %s, and finds the first at %s and the last at %s\n", job.rank,
              job.size, rendezvous.root_payload.c_str(), rendezvous.peers.front().host,
              rendezvous.peers.back().host);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
