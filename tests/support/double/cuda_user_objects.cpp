// CUDA's entry points for user objects, which tie a program's resources to graphs.
#include "cuda_call.hpp"
#include "streams.hpp"

using namespace doubled;

namespace {

/// Its destructor runs on a worker thread, some time after the last reference has gone.
struct UserObject {
  using Handle = cudaUserObject_t;
  static constexpr const char* noun = "user object";

  UserObject(Work destructor, unsigned references)
      : destructor{std::move(destructor)}, references{references} {}
  UserObject(const UserObject&) = delete;
  UserObject& operator=(const UserObject&) = delete;
  ~UserObject() { Task::after({}, std::move(destructor)); }

  Work destructor;
  unsigned references;  ///< the program's own
};

void release_references(cudaUserObject_t handle, unsigned count) {
  const auto object = handles<UserObject>().find(handle);
  if (count > object->references)
    violation("the program does not hold so many references to the user object");
  object->references -= count;
  if (object->references == 0) handles<UserObject>().remove(handle);
}

}  // namespace

cudaError_t cudaUserObjectCreate(cudaUserObject_t* object, void* argument, cudaHostFn_t destructor,
                                 unsigned references, unsigned flags) {
  return cuda_call(__func__, [&] {
    require(object != nullptr && destructor != nullptr && references > 0);
    require(flags == cudaUserObjectNoDestructorSync);
    *object = handles<UserObject>().add(
        std::make_shared<UserObject>(host_function(destructor, argument), references));
  });
}

cudaError_t cudaUserObjectRelease(cudaUserObject_t object, unsigned count) {
  return cuda_call(__func__, [&] {
    require(count > 0);
    release_references(object, count);
  });
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object, unsigned count,
                                      unsigned flags) {
  return cuda_call(__func__, [&] {
    require(graph != nullptr && count > 0 && (flags == 0 || flags == cudaGraphUserObjectMove));
    handles<Graph>().find(graph)->retain(handles<UserObject>().find(object));
    if (flags == cudaGraphUserObjectMove) release_references(object, count);
  });
}
