// The double's NCCL entry points, to which rename_twin.sh gives these names.
#pragma once

#include <nccl.h>

#define DECLARE_TWIN(name) extern "C" decltype(name) twin_##name
DECLARE_TWIN(ncclAllGather);
DECLARE_TWIN(ncclAllReduce);
DECLARE_TWIN(ncclAlltoAll);
DECLARE_TWIN(ncclBroadcast);
DECLARE_TWIN(ncclCommAbort);
DECLARE_TWIN(ncclCommDeregister);
DECLARE_TWIN(ncclCommDestroy);
DECLARE_TWIN(ncclCommFinalize);
DECLARE_TWIN(ncclCommGetAsyncError);
DECLARE_TWIN(ncclCommInitRankConfig);
DECLARE_TWIN(ncclCommRegister);
DECLARE_TWIN(ncclCommSplit);
DECLARE_TWIN(ncclCommWindowDeregister);
DECLARE_TWIN(ncclCommWindowRegister);
DECLARE_TWIN(ncclGather);
DECLARE_TWIN(ncclGetLastError);
DECLARE_TWIN(ncclGetUniqueId);
DECLARE_TWIN(ncclGroupEnd);
DECLARE_TWIN(ncclGroupStart);
DECLARE_TWIN(ncclMemAlloc);
DECLARE_TWIN(ncclMemFree);
DECLARE_TWIN(ncclRecv);
DECLARE_TWIN(ncclRedOpCreatePreMulSum);
DECLARE_TWIN(ncclRedOpDestroy);
DECLARE_TWIN(ncclReduce);
DECLARE_TWIN(ncclReduceScatter);
DECLARE_TWIN(ncclScatter);
DECLARE_TWIN(ncclSend);
#undef DECLARE_TWIN
