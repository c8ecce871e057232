#include "library.hpp"

#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <link.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <concepts>
#include <cstring>
#include <span>

#include "control.hpp"

namespace simulator {
namespace {

/// The sections of an ELF file that the dynamic linker has accepted.
class ElfFile {
 public:
  explicit ElfFile(const std::string& path) {
    const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    struct stat status{};
    if (file < 0 || fstat(file, &status) != 0) unsupported(path + " cannot be read");
    const auto size = static_cast<std::size_t>(status.st_size);
    void* const start = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file, 0);
    close(file);
    if (start == MAP_FAILED) unsupported(path + " cannot be mapped");
    bytes_ = {static_cast<char*>(start), size};
  }
  ElfFile(const ElfFile&) = delete;
  ElfFile& operator=(const ElfFile&) = delete;
  ~ElfFile() { munmap(bytes_.data(), bytes_.size()); }

  [[nodiscard]] std::span<const Elf64_Shdr> sections() const {
    const Elf64_Ehdr& header = array_at<Elf64_Ehdr>(0, sizeof(Elf64_Ehdr)).front();
    return array_at<Elf64_Shdr>(header.e_shoff, header.e_shnum * sizeof(Elf64_Shdr));
  }

  [[nodiscard]] std::span<const Elf64_Sym> symbols(const Elf64_Shdr& section) const {
    return array_at<Elf64_Sym>(section.sh_offset, section.sh_size);
  }

  [[nodiscard]] std::span<const Elf64_Rela> relocations(const Elf64_Shdr& section) const {
    return array_at<Elf64_Rela>(section.sh_offset, section.sh_size);
  }

  [[nodiscard]] const char* name_of(const Elf64_Sym& symbol, const Elf64_Shdr& table) const {
    return &bytes_[sections()[table.sh_link].sh_offset + symbol.st_name];
  }

 private:
  template <std::copyable Entry>
  [[nodiscard]] std::span<const Entry> array_at(std::size_t offset, std::size_t bytes) const {
    if (offset > bytes_.size() || bytes > bytes_.size() - offset) unsupported("NCCL's file is truncated");
    return {reinterpret_cast<const Entry*>(bytes_.data() + offset), bytes / sizeof(Entry)};
  }

  std::span<char> bytes_;
};

/// x86-64 for `movabs $target, %rax; jmp *%rax`.
struct [[gnu::packed]] Jump {
  std::uint8_t move[2] = {0x48, 0xb8};
  void* target = nullptr;
  std::uint8_t jump[2] = {0xff, 0xe0};
};

/// x86-64 for `movabs $argument, %rdi`, and a jump.
struct [[gnu::packed]] JumpWithArgument {
  std::uint8_t move[2] = {0x48, 0xbf};
  const void* argument = nullptr;
  Jump then;
};

constexpr std::size_t page_bytes = 4096;

void protect(std::uintptr_t address, std::size_t bytes, int protection) {
  const std::uintptr_t first = address / page_bytes * page_bytes;
  if (mprotect(reinterpret_cast<void*>(first), address + bytes - first, protection) != 0)
    unsupported("this system does not let a process change its own code");
}

}  // namespace

Library::Library(const std::string& path)
    : path_{path}, handle_{dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)} {
#ifndef __x86_64__
  unsupported("it needs an x86-64 processor");
#endif
  link_map* map = nullptr;
  if (handle_ == nullptr || dlinfo(handle_, RTLD_DI_LINKMAP, &map) != 0)
    unsupported(std::string{"NCCL cannot be loaded: "} + dlerror());
  path_ = map->l_name;
  base_ = map->l_addr;
}

void* Library::exported(const char* name) const {
  void* const function = dlsym(handle_, name);
  if (function == nullptr) unsupported(path_ + " has no " + name);
  return function;
}

std::size_t Library::redirect_functions(const Replacements& replacements) const {
  const ElfFile file{path_};
  std::size_t count = 0;
  for (const Elf64_Shdr& section : file.sections()) {
    if (section.sh_type != SHT_SYMTAB) continue;
    for (const Elf64_Sym& symbol : file.symbols(section)) {
      if (ELF64_ST_TYPE(symbol.st_info) != STT_FUNC || symbol.st_size < sizeof(Jump)) continue;
      const Jump jump{.target = replacements(file.name_of(symbol, section))};
      if (jump.target == nullptr) continue;
      const std::uintptr_t address = base_ + symbol.st_value;
      protect(address, sizeof jump, PROT_READ | PROT_WRITE);
      std::memcpy(reinterpret_cast<void*>(address), &jump, sizeof jump);
      protect(address, sizeof jump, PROT_READ | PROT_EXEC);
      ++count;
    }
  }
  return count;
}

void Library::redirect_imports(const Replacements& replacements) const {
  const ElfFile file{path_};
  for (const Elf64_Shdr& section : file.sections()) {
    if (section.sh_type != SHT_RELA) continue;
    const Elf64_Shdr& table = file.sections()[section.sh_link];
    for (const Elf64_Rela& relocation : file.relocations(section)) {
      const auto type = ELF64_R_TYPE(relocation.r_info);
      if (type != R_X86_64_JUMP_SLOT && type != R_X86_64_GLOB_DAT) continue;
      void* const target =
          replacements(file.name_of(file.symbols(table)[ELF64_R_SYM(relocation.r_info)], table));
      if (target == nullptr) continue;
      const std::uintptr_t address = base_ + relocation.r_offset;
      protect(address, sizeof target, PROT_READ | PROT_WRITE);
      *reinterpret_cast<void**>(address) = target;
    }
  }
}

void* bind_name(int (*target)(const char*), std::string_view name) {
  struct Stub {
    JumpWithArgument code;
    std::array<char, 106> name;
  };
  constexpr std::size_t capacity = 2048;
  alignas(page_bytes) static std::array<std::byte, capacity * sizeof(Stub)> stubs;
  static std::atomic<std::size_t> used = 0;

  const std::size_t index = used++;
  if (index >= capacity) unsupported("NCCL has more CUDA functions than there is room for");
  auto* const stub = new (&stubs[index * sizeof(Stub)]) Stub{};
  name.copy(stub->name.data(), stub->name.size() - 1);
  stub->code = {.argument = stub->name.data(), .then = {.target = reinterpret_cast<void*>(target)}};
  protect(reinterpret_cast<std::uintptr_t>(stub), sizeof(Stub), PROT_READ | PROT_WRITE | PROT_EXEC);
  return stub;
}

}  // namespace simulator
