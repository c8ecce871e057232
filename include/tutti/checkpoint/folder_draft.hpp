#pragma once

#include <memory>
#include <utility>
#include <vector>

#include <tutti/checkpoint/atomic_replace.hpp>
#include <tutti/checkpoint/nanotron_save.hpp>
#include <tutti/checkpoint/output_file.hpp>

namespace tutti::detail {

/// One rank's part in replacing a model's folder. It communicates nothing.
struct FolderDraft {
  fs::path target{};
  fs::path draft{};
  std::vector<OutputFile> files{};
  std::unique_ptr<AtomicReplace> replace{};  ///< on rank 0

  void write(BackendCopy backend_copy) const {
    RectWriter writer{std::move(backend_copy)};
    use_draft(draft, [&] {
      for (const OutputFile& file : files) file.write_into(draft, writer);
    });
  }

  /// Once all ranks have written.
  void commit() {
    if (!replace) return;
    const std::unique_ptr<AtomicReplace> owned = std::move(replace);
    use_draft(draft, [&] { nanotron::expect_only_parameters(target); });  // writing may have taken minutes
    owned->commit();
  }
};

}  // namespace tutti::detail
