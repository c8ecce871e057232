// NCCL's entry points for collectives, sends and receives, and the checks on their arguments.
#include "arithmetic.hpp"
#include "group.hpp"

using namespace doubled;

namespace {

/// How many times `count` elements this rank's buffers hold. Zero where one is not used.
struct Parts {
  std::size_t in;
  std::size_t out;
};

Parts parts_of(const Signature& call, const Communicator& comm) {
  const auto all = static_cast<std::size_t>(comm.size);
  const std::size_t at_root = comm.rank == call.root ? 1 : 0;
  switch (call.kind) {
    case Kind::reduce: return {1, at_root};
    case Kind::reduce_scatter: return {all, 1};
    case Kind::broadcast: return {at_root, 1};
    case Kind::all_gather: return {1, all};
    case Kind::gather: return {1, at_root * all};
    case Kind::scatter: return {at_root * all, 1};
    case Kind::all_to_all: return {all, all};
    case Kind::send: return {1, 0};
    case Kind::recv: return {0, 1};
    default: return {1, 1};
  }
}

void check_signature(const Signature& call, const Communicator& comm) {
  if (call.made_of_transfers()) {
    require_version(NCCL_VERSION(2, 28, 3));
  }
  require_argument(call.root >= 0 && call.root < comm.size, "invalid root or peer");
  require_argument(call.type < ncclNumTypes, "invalid data type");
  if (call.op >= ncclNumOps) {
    require_argument(comm.operators.contains(call.op), "invalid reduction");
    require_argument(comm.operators.at(call.op).type == call.type, "the reduction is for another data type");
  }
  if (call.op == ncclAvg || call.type == ncclBfloat16)
    require_version(NCCL_VERSION(2, 10, 0), ncclInvalidArgument);
  if (call.type == ncclFloat8e4m3 || call.type == ncclFloat8e5m2) {
    require_version(NCCL_VERSION(2, 24, 0), ncclInvalidArgument);
    require_argument(!call.reduces() || call.count == 0 || compute_capability() >= 90,
                     "reducing fp8 needs sm_90");
  }
}

Region checked_buffer(const char* role, const void* pointer, std::size_t parts, const Signature& call,
                      int device) {
  if (parts == 0 || call.count == 0) return {};
  const auto refuse = [role](const char* why) { violation(std::string{"the "} + role + " buffer " + why); };
  if (pointer == nullptr) refuse("is null");
  const std::size_t element = size_of(call.type);
  const std::optional<Region> region =
      call.count > device_capacity ? std::nullopt : locate(pointer, parts * call.count * element);
  if (!region) refuse("runs past the end of its allocation");
  if (region->pageable()) refuse("is in host memory");
  if (region->on_device() && region->allocation->device != device) refuse("is on another device");
  if (call.reduces() && reinterpret_cast<std::uintptr_t>(pointer) % element != 0) refuse("is misaligned");
  return *region;
}

/// In place, the buffers are one and the same, or the smaller is this rank's part of the larger.
void check_overlap(const Call& call, const Communicator& comm) {
  if (call.in.size == 0 || call.in.allocation != call.out.allocation) return;
  const Region& whole = call.in.size >= call.out.size ? call.in : call.out;
  const Region& part = call.in.size >= call.out.size ? call.out : call.in;
  if (part.storage + part.size <= whole.storage || whole.storage + whole.size <= part.storage) return;
  const std::size_t offset = part.size == whole.size ? 0 : static_cast<std::size_t>(comm.rank) * part.size;
  if (part.storage != whole.storage + offset || (call.kind == Kind::all_to_all && comm.size > 1)) {
    violation("the buffers overlap, but not in this call's in-place form");
  }
}

/// What NCCL_CHECK_POINTERS asks for. It includes the buffers that a gather or a scatter does not use.
void check_pointers(const Signature& call, const void* in, const void* out, const Communicator& comm) {
  bind_context();
  const auto check = [&](const void* pointer) {
    const auto allocation = allocation_at(pointer);
    require_argument(allocation != nullptr, "a buffer is not a valid pointer");
    require_argument(
        allocation->allocator == Allocator::cuda_malloc_host || allocation->device == comm.device,
        "a buffer is on another device");
  };
  if (call.point_to_point()) {
    if (call.count > 0) check(call.kind == Kind::send ? in : out);
    return;
  }
  if (call.kind != Kind::broadcast || comm.rank == call.root) check(in);
  if (call.kind != Kind::reduce || comm.rank == call.root) check(out);
}

/// Notes where the buffers are that all ranks have. In place, the smaller counts as being where the larger
/// is.
void place(Call& call, const Communicator& comm) {
  const auto placement = [&](const Region& buffer, const Region& other) {
    const bool within = buffer.allocation == other.allocation && buffer.storage >= other.storage &&
                        buffer.storage + buffer.size <= other.storage + other.size;
    return comm.registrations.placement_of(within ? other : buffer);
  };
  if (call.kind != Kind::broadcast) call.in_placement = placement(call.in, call.out);
  if (call.kind != Kind::reduce) call.out_placement = placement(call.out, call.in);
}

ncclResult_t submit(const char* name, const Signature& signature, const void* in, void* out,
                    ncclComm_t handle, cudaStream_t stream_handle) {
  return grouped_call(name, [&](Group& group) {
    ++process().counters.nccl_calls;
    const CommunicatorPtr comm = find_communicator(handle);
    group.join(comm);
    if (comm->finalized) violation("the communicator has been finalized");
    if (!comm->fabric) violation("the communicator's init has not finished");
    fail_if_planned();
    check_signature(signature, *comm);
    if (comm->checks_pointers) check_pointers(signature, in, out, *comm);
    const StreamPtr stream = find_stream(stream_handle, comm->device);
    require(stream->device == comm->device, cudaErrorInvalidResourceHandle);

    const Parts parts = parts_of(signature, *comm);
    Call call{signature, checked_buffer("send", in, parts.in, signature, comm->device),
              checked_buffer("receive", out, parts.out, signature, comm->device)};
    check_overlap(call, *comm);
    place(call, *comm);
    if (!call.reduces()) call.count *= size_of(std::exchange(call.type, ncclInt8));  // It only moves bytes.
    // As in NCCL, the call copies its operator, which may be destroyed before the group ends.
    if (call.op >= ncclNumOps) call.factor = comm->operators.at(std::exchange(call.op, pre_mul_sum));
    group.add(comm, stream, std::move(call));
  });
}

}  // namespace

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t handle) {
  return nccl_call(__func__, [&] {
    const CommunicatorPtr comm = find_communicator(handle);
    comm->require_ready();
    require_argument(op != nullptr && scalar != nullptr, "the operator or the scalar is null");
    require_argument(type < ncclNumTypes, "invalid data type");
    if (residence != ncclScalarHostImmediate) violation("the double takes only scalars on the host");
    static int last_handle = ncclNumOps;
    *op = static_cast<ncclRedOp_t>(++last_handle);
    Scalar& factor = comm->operators[*op];
    factor.type = type;
    std::memcpy(factor.value, scalar, size_of(type));
  });
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) {
  return nccl_call(__func__, [&] {
    require_argument(find_communicator(comm)->operators.erase(op) == 1,
                     "the communicator has no such operator");
  });
}

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  return submit(__func__, {Kind::all_reduce, count, type, op}, in, out, comm, stream);
}

ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  return submit(__func__, {Kind::reduce, count, type, op, root}, in, out, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  return submit(__func__, {Kind::reduce_scatter, count, type, op}, in, out, comm, stream);
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return submit(__func__, {Kind::broadcast, count, type, ncclSum, root}, in, out, comm, stream);
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  return submit(__func__, {Kind::all_gather, count, type}, in, out, comm, stream);
}

ncclResult_t ncclGather(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  return submit(__func__, {Kind::gather, count, type, ncclSum, root}, in, out, comm, stream);
}

ncclResult_t ncclScatter(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                         ncclComm_t comm, cudaStream_t stream) {
  return submit(__func__, {Kind::scatter, count, type, ncclSum, root}, in, out, comm, stream);
}

ncclResult_t ncclAlltoAll(const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
  return submit(__func__, {Kind::all_to_all, count, type}, in, out, comm, stream);
}

ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return submit(__func__, {Kind::send, count, type, ncclSum, peer}, in, nullptr, comm, stream);
}

ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return submit(__func__, {Kind::recv, count, type, ncclSum, peer}, nullptr, out, comm, stream);
}
