// Saving over a checkpoint: failures, other jobs that save at the same time, and permissions.
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <functional>
#include <utility>

#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/xattr.h>

#include "counting_model.hpp"

using namespace support;
using tutti::ArgumentError;
using Names = std::set<std::string>;

namespace {

/// What the system calls below do in this process. A save makes one of them between any two of its steps.
struct FileSystem {
  bool has_local_locks = false;  ///< as if each save ran on another machine
  bool can_swap = true;
  int calls_until_pause = -1;
  std::function<void()> pause{};  ///< runs before that call

  void count_call() {
    if (calls_until_pause < 0) return;
    if (--calls_until_pause < 0) pause();
  }
} file_system;

void save_two_tensors(const Comm& world, const fs::path& path, float first) {
  CountingModel model{world, {}, first};
  for (const char* name : {"a.x", "b.x"}) model.add(name, {2});
  model.save(path);
}

struct stat stat_of(const fs::path& path) {
  struct stat status{};
  REQUIRE(::stat(path.c_str(), &status) == 0);
  return status;
}

constexpr uid_t nobody = 65'534;

/// Whether this process can give files away, and so act as another user.
bool can_change_owner(const Folder& folder) {
  return ::geteuid() == 0 && ::chown(folder.path().c_str(), nobody, nobody) == 0;
}

}  // namespace

extern "C" int flock(int descriptor, int operation) noexcept {
  file_system.count_call();
  return file_system.has_local_locks ? 0 : static_cast<int>(::syscall(SYS_flock, descriptor, operation));
}

extern "C" int fsync(int descriptor) {
  file_system.count_call();
  return file_system.pause ? 0 : static_cast<int>(::syscall(SYS_fsync, descriptor));
}

extern "C" int renameat2(int from_folder, const char* from, int to_folder, const char* to,
                         unsigned flags) noexcept {
  file_system.count_call();
  if (file_system.can_swap)
    return static_cast<int>(::syscall(SYS_renameat2, from_folder, from, to_folder, to, flags));
  errno = EINVAL;
  return -1;
}

TEST_CASE("a full disk or a killed rank leaves the previous checkpoint whole", "[checkpoint]") {
  for (const char* name : {"step", "model.safetensors"}) {
    const Folder folder;
    // A limit on the size of files stops one rank's write halfway, with an error or with a signal.
    const auto save = [&](const Comm& world, float first, int failing_rank = -1,
                          void (*handler)(int) = SIG_IGN) {
      CountingModel model{world, {.tp = 2}, first};
      model.add("a", {4}, model.ctx.tp(), {});
      model.add("b", {2, 4096}, model.ctx.tp(), {});
      const rlimit limit{8192, 8192};
      std::signal(SIGXFSZ, handler);
      if (world.rank() == failing_rank) setrlimit(RLIMIT_FSIZE, &limit);
      model.save(folder / name);
    };
    on_world(2, [&](Comm& world) { save(world, 1); });
    const Names files = files_under(folder.path());

    on_world(2, [&](Comm& world) {
      check_throws<tutti::BackendError>([&] { save(world, 50, 1, SIG_IGN); },
                                        {"on rank 1", "cannot write", "too large"});
      tutti::barrier(world);
    });
    check_counts_from(folder / name, 2, 1);
    CHECK(files_under(folder.path()) == files);

    for (const int failing_rank : {1, 0}) {
      const auto body = [&](Comm& world) {
        check_throws<tutti::PeerError>(
            [&] { save(world, 50, failing_rank, [](int) { std::raise(SIGKILL); }); });
      };
      on_world(2, body, {}, {.casualties = {failing_rank}});
      check_counts_from(folder / name, 2, 1);
    }
    CHECK(files_under(folder.path()) != files);
    on_world(2, [&](Comm& world) { save(world, 9); });
    check_counts_from(folder / name, 2, 9);
    CHECK(files_under(folder.path()) == files);
  }
}

TEST_CASE("two jobs that save to one path leave one whole checkpoint, whatever the timing", "[checkpoint]") {
  const Folder folder;
  on_world(1, [&](Comm& world) {
    const Comm other_job = world.split(0);
    const std::pair<const char*, FileSystem> cases[] = {
        {"step", {}},
        {"step", {.has_local_locks = true, .can_swap = false}},
        {"step", {.can_swap = false}},
        {"f.safetensors", {}},
        {"f.safetensors", {.has_local_locks = true}}};
    for (const auto& [name, kind] : cases) {
      const fs::path path = folder / "out" / name;
      for (int calls = 0; calls == 0 || file_system.calls_until_pause < 0; ++calls) {
        file_system = kind;
        save_two_tensors(world, path, 1);
        const Names files = files_under(folder.path());
        bool was_committed = false;
        file_system.calls_until_pause = calls;
        file_system.pause = [&] {
          was_committed = whole_of(tutti::Checkpoint{path}, "a.x")[0] == 10;
          check_counts_from(path, 2, was_committed ? 10 : 1);
          save_two_tensors(other_job, path, 20);
        };
        float expected = 20;
        try {
          save_two_tensors(world, path, 10);
          if (!was_committed) expected = 10;
        } catch (const ArgumentError& error) {
          CHECK(kind.has_local_locks);
          check_mentions(error.what(), {"a later save"});
        }
        check_counts_from(path, 2, expected);
        CHECK(files_under(folder.path()) == files);
      }
    }
  });
}

TEST_CASE("a save that is killed between its two renames leaves the previous checkpoint", "[checkpoint]") {
  const Folder folder;
  const auto killed_save = [&](Comm& world) {
    const Comm alone = world.split(world.rank());
    if (world.rank() == 1) return check_throws<tutti::PeerError>([&] { tutti::barrier(world); });
    file_system = {.can_swap = false};
    save_two_tensors(alone, folder.path(), 1);
    file_system.calls_until_pause = 0;
    file_system.pause = [&] {
      if (!fs::exists(folder / "model")) std::raise(SIGKILL);
      file_system.calls_until_pause = 0;
    };
    save_two_tensors(alone, folder.path(), 10);
  };
  on_world(2, killed_save, {}, {.casualties = {0}});
  REQUIRE(!fs::exists(folder / "model"));
  check_counts_from(folder.path(), 2, 1);
  on_world(1, [&](Comm& world) { save_two_tensors(world, folder.path(), 20); });
  check_counts_from(folder.path(), 2, 20);
  CHECK(std::distance(fs::directory_iterator{folder.path()}, {}) == 1);
}

TEST_CASE("a save keeps the permissions of what it replaces, damaged or not", "[checkpoint]") {
  const Folder folder;
  write_file(folder / "step/model/model_a.safetensors", "damaged");
  write_file(folder / "model.safetensors", "damaged");
  const fs::path replaced[] = {folder / "step/model", folder / "model.safetensors"};
  for (const fs::path& path : replaced) fs::permissions(path, fs::perms::owner_all);
  on_world(1, [&](Comm& world) {
    CountingModel model{world, {}};
    model.add("a", {2});
    for (const char* name : {"step", "model.safetensors"}) model.save(folder / name);
  });
  for (const fs::path& path : replaced) {
    check_counts_from(path, 1, 1);
    CHECK(bool{fs::status(path).permissions() == fs::perms::owner_all});
  }
}

TEST_CASE("a draft is private, and every file keeps its mode, group and ACL", "[checkpoint]") {
  const Folder folder;
  const gid_t group = can_change_owner(folder) ? nobody : ::getegid();
  const std::pair<const char*, mode_t> modes[] = {{"f.safetensors", 0640},
                                                  {"model", 02750},
                                                  {"model/a", 0710},
                                                  {"model/a/model_x.safetensors", 0440},
                                                  {"model/b/model_x.safetensors", 0664}};
  // user::rw- user:0:r-- group::--- mask::r-- other::---
  const std::string acl =
      bytes_of<std::uint32_t>({2, 0x60001, ~0U, 0x40002, 0, 0x4, ~0U, 0x40010, ~0U, 0x20, ~0U});
  on_world(1, [&](Comm& world) {
    ::umask(022);
    const fs::path file = folder / "f.safetensors";
    for (const fs::path& path : {folder.path(), file}) save_two_tensors(world, path, 1);
    CHECK((stat_of(file).st_mode & ALLPERMS) == 0644);
    CHECK((stat_of(folder / "model").st_mode & ACCESSPERMS) == 0755);
    for (const auto& [name, mode] : modes) {
      REQUIRE(::chown((folder / name).c_str(), static_cast<uid_t>(-1), group) == 0);
      REQUIRE(::chmod((folder / name).c_str(), mode) == 0);
    }
    const bool has_acl = ::setxattr(file.c_str(), "system.posix_acl_access", acl.data(), acl.size(), 0) == 0;

    int drafts = 0;
    file_system.calls_until_pause = 0;
    file_system.pause = [&] {
      for (const auto& entry : fs::directory_iterator{folder.path()}) {
        if (!entry.path().filename().native().starts_with('.')) continue;
        CHECK((stat_of(entry.path()).st_mode & ACCESSPERMS) == 0700);
        ++drafts;
      }
      file_system.calls_until_pause = 0;
    };
    CountingModel model{world, {}};
    for (const char* name : {"a.x", "b.x", "c.x"}) model.add(name, {2});
    for (const fs::path& path : {folder.path(), file}) model.save(path);
    CHECK(drafts > 2);
    for (const auto& [name, mode] : modes) {
      CHECK((stat_of(folder / name).st_mode & ALLPERMS) == mode);
      CHECK(stat_of(folder / name).st_gid == group);
    }
    CHECK((stat_of(folder / "model/c").st_mode & ALLPERMS) == 0710);
    CHECK((stat_of(folder / "model/c/model_x.safetensors").st_mode & ALLPERMS) == 0440);
    CHECK((::getxattr(file.c_str(), "system.posix_acl_access", nullptr, 0) == std::ssize(acl)) == has_acl);
  });
}

TEST_CASE("another user's files are not deleted or needed, and another group gains nothing", "[checkpoint]") {
  const Folder folder;
  SKIP_UNLESS(can_change_owner(folder), "only root can act as two users");
  const fs::path secret =
      write_file(folder / "model/model_final.safetensors", tensors_file({one_float("data", 1)}));
  const fs::path file = write_file(folder / "f.safetensors", "old");
  write_file(folder / "volume/model/model.safetensors", tensors_file({one_float("a", 1)}));
  for (const char* name : {"model", "volume", "volume/model", "volume/model/model.safetensors"})
    fs::permissions(folder / name, fs::perms::all);
  REQUIRE(::mkdir((folder / "volume/model/lost+found").c_str(), 0700) == 0);
  REQUIRE(::chmod(secret.c_str(), 0600) == 0);
  REQUIRE(::chown(file.c_str(), nobody, nobody - 1) == 0);
  REQUIRE(::chmod(file.c_str(), 0640) == 0);
  on_world(1, [&](Comm& world) {
    REQUIRE(::seteuid(nobody) == 0);
    check_throws<ArgumentError>([&] { save_two_tensors(world, folder.path(), 1); },
                                {"model_final.safetensors", "Permission denied"});
    save_two_tensors(world, file, 1);
    CHECK(tutti::Checkpoint{folder / "volume/model"}.contains("a"));
    REQUIRE(::seteuid(0) == 0);
  });
  CHECK(fs::exists(secret));
  CHECK((stat_of(file).st_mode & ALLPERMS) == 0600);
}

TEST_CASE("a save deletes only what it can tell is a checkpoint's", "[checkpoint]") {
  const Folder folder;
  on_world(1, [&](Comm& world) {
    save_two_tensors(world, folder.path(), 1);
    const std::string two = tensors_file({one_float("a", 1), one_float("b", 2)});
    const fs::path foreign = folder / "model/model_final.safetensors";
    for (const std::string& content :
         {safetensors("{" + header_entry("x", "U8", "[1,1,1,1,1,1,1,1,1]", 0, 1) + "}", "!"),
          one_tensor("x", "F3", {1}, "!"), two.substr(0, two.size() - 1),
          std::string{"PK\3\4, as torch.save writes"}}) {
      write_file(foreign, content);
      check_throws<ArgumentError>([&] { save_two_tensors(world, folder.path(), 5); },
                                  {"model_final", "would delete"});
      CHECK(content_of(foreign) == content);
    }
    fs::remove(foreign);
    file_system.calls_until_pause = 1;
    file_system.pause = [&] { write_file(foreign, two); };
    check_throws<ArgumentError>([&] { save_two_tensors(world, folder.path(), 5); },
                                {"model_final", "would delete"});
    fs::remove(foreign);
    check_counts_from(folder.path(), 2, 1);

    write_file(folder / "model/a/model_x.safetensors", std::string(100, '\xFF'));
    for (const fs::path& path : {folder.path(), folder / (std::string(243, 'x') + ".safetensors")}) {
      save_two_tensors(world, path, 5);
      if (path.has_extension()) check_counts_from(path, 2, 5);
    }
    check_counts_from(folder.path(), 2, 5);
  });
}
