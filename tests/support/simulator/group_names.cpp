// In a library of their own, so that the linker takes them only if the program has no definitions of its own,
// as <tutti/nccl.hpp> gives it.
extern "C" {

int pncclGroupStart();  // NOLINT(readability-identifier-naming)
int pncclGroupEnd();    // NOLINT(readability-identifier-naming)

[[gnu::weak]] int ncclGroupStart() { return pncclGroupStart(); }
[[gnu::weak]] int ncclGroupEnd() { return pncclGroupEnd(); }
}
