// The files of a checkpoint that is being written, and those of the one whose place it takes.
#pragma once

#include <filesystem>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "manifest/manifest.h"
#include "sink/output_file.h"

namespace tensorlift {

// Whenever the process stops, a reader finds the old checkpoint, the new one, or an error. Nothing
// changes before `commit`.
//
// The old checkpoint is the file at `path`, an index of that name, and those files that the index
// lists, that are named as its shards, and that no other index in the folder lists.
class OutputCheckpoint {
 public:
  // With one shard, there is just the file at `path`.
  OutputCheckpoint(std::filesystem::path path, std::size_t shard_count);

  OutputCheckpoint(const OutputCheckpoint&) = delete;
  OutputCheckpoint& operator=(const OutputCheckpoint&) = delete;
  ~OutputCheckpoint() = default;

  // The new files: the shards in order, then any indexes.
  std::vector<std::filesystem::path> files() const;

  // Whether `commit` replaces or removes a file that `source` is read from. Throws
  // `invalid_argument` if that is only some of the old shards.
  bool overwrites(const Manifest& source) const;

  // For a change that removes the file at `path`, or renames its tensors. Throws
  // `invalid_argument` if an index or a config.json in the folder counts on that file.
  void refuse_to_break_links() const;

  // Starts the next shard. The one before must be whole.
  OutputFile& add_shard();

  // `index` is the text of the index, if there are several shards. Returns the files it removed.
  // With `is_in_place` the work cannot be repeated, so a failure keeps what is needed to finish it.
  std::vector<std::filesystem::path> commit(const std::string& index, bool is_in_place);

 private:
  using Names = std::set<std::string>;
  using Files = std::vector<std::unique_ptr<OutputFile>>;

  std::filesystem::path beside(const std::string& name) const;
  std::unique_ptr<OutputFile> new_file(const std::string& name) const;
  bool exists(const std::string& name) const;
  std::optional<Names> listed_in(const std::string& index) const;
  void find_old_files();
  std::vector<std::string> stale_files() const;
  Files write_indexes(const std::string& text) const;

  std::filesystem::path path_;
  std::string name_;
  std::vector<std::string> shards_;
  std::vector<std::string> indexes_;
  Names old_shards_;
  Names old_indexes_;
  Files written_;
};

}  // namespace tensorlift
