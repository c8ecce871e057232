// Whatever a checkpoint's files hold, it is refused with an ArgumentError, or every tensor of it loads.
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <fstream>

#include <tutti/checkpoint.hpp>
#include <tutti/checkpoint/stored_type.hpp>

namespace {

namespace fs = std::filesystem;

struct Folder {
  Folder() {
    if (mkdtemp(path.data()) == nullptr) std::abort();
  }
  ~Folder() { fs::remove_all(path); }
  std::string path = fs::temp_directory_path() / "tutti-fuzz-XXXXXX";
};

void write(const fs::path& path, const std::string& content) {
  fs::create_directories(path.parent_path());
  fs::remove(path);
  std::ofstream{path, std::ios::binary} << content;
}

std::string safetensors(const std::string& header) {
  const std::uint64_t length = header.size();
  return std::string{reinterpret_cast<const char*>(&length), sizeof length} + header + std::string(24, '\1');
}

/// Edits valid text, which reaches further than bytes from nothing: each three bytes give a position,
/// a kind of edit and a value.
std::string edited(std::string text, std::string_view edits) {
  for (; edits.size() >= 3 && !text.empty(); edits.remove_prefix(3)) {
    const std::size_t place = static_cast<unsigned char>(edits[0]) % text.size();
    text.replace(place, edits[1] & 1, (edits[1] & 2) != 0 ? 0 : 1, edits[2]);
  }
  return text;
}

void read(const fs::path& path) {
  std::optional<tutti::Checkpoint> checkpoint;
  try {
    checkpoint.emplace(path);
  } catch (const tutti::ArgumentError&) {
    return;
  }
  for (const std::string& name : checkpoint->names()) {
    const tutti::Shape shape = checkpoint->shape(name);
    const tutti::detail::StoredType& type = *tutti::detail::stored_type(checkpoint->stored_dtype(name));
    std::vector<std::byte> zeros(tutti::element_count(shape) * type.bits / 8);
    std::vector<std::byte> ones(zeros.size(), std::byte{0xFF});
    checkpoint->load(name, zeros);
    checkpoint->load(name, ones);
    if (zeros != ones) std::abort();  // an element was left out
    if (shape.empty() || !type.is_float()) continue;
    const auto info = tutti::shard_of({.split_dim = -1, .remainder = tutti::Remainder::pad}, shape, 1, 2);
    std::vector<tutti::bfloat16> shard(tutti::element_count(info.local_shape));
    try {
      checkpoint->load(name, info, shard);
    } catch (const tutti::ArgumentError& error) {
      if (!std::strstr(error.what(), "outside the range") && !std::strstr(error.what(), "has the scale"))
        throw;
    }
  }
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const Folder folder;
  if (size == 0) return 0;
  const fs::path top = folder.path;
  const std::string rest{reinterpret_cast<const char*>(data) + 1, size - 1};
  const std::string plain =
      R"({"a":{"dtype":"F16","shape":[2,4],"data_offsets":[0,16]},"__metadata__":{"k":"v"},)"
      R"("b":{"dtype":"I64","shape":[],"data_offsets":[16,24]}})";
  const auto shard = [](const std::string& columns) {
    return R"({"__metadata__":{"local_global_slices_pairs":"None,None,None|0,3,1#0,2,None|)" + columns +
           R"x(,None","unsharded_shape":"(np.int64(2), 6)"},"data":{"dtype":"F32","shape":[2,3],"data_offsets":[0,24]}})x";
  };
  switch (data[0] % 4) {
    case 0:
    case 1:
      write(top / "file", data[0] % 4 == 0 ? rest : safetensors(edited(plain, rest)));
      read(top / "file");
      break;
    case 2:
      write(top / "hub/f", safetensors(plain));
      write(top / "hub/model.safetensors.index.json", edited(R"({"weight_map":{"a":"f","b":"./f"}})", rest));
      read(top / "hub");
      break;
    default:
      write(top / "nanotron/model/model_w_pp-rank-0-of-1_tp-rank-0-of-2.safetensors",
            safetensors(shard("0,3")));
      write(top / "nanotron/model/model_w_pp-rank-0-of-1_tp-rank-1-of-2.safetensors",
            safetensors(edited(shard("3,6"), rest)));
      read(top / "nanotron");
  }
  return 0;
}
