// In a library of their own, so that the linker takes them only if the program has no definitions of its own,
// as <tutti/nccl.hpp> gives it.
#include <nccl.h>

[[gnu::weak]] ncclResult_t ncclGroupStart() { return pncclGroupStart(); }
[[gnu::weak]] ncclResult_t ncclGroupEnd() { return pncclGroupEnd(); }
