#include "api/output_checkpoint.h"

#include <algorithm>

#include "base/bytes.h"
#include "formats/context.h"
#include "formats/folder.h"
#include "formats/sharded/index_file.h"
#include "formats/sharded/names.h"
#include "platform/path.h"

namespace tensorlift {
namespace {

// An open file vanishes with the process, but a process may have as few as 1,024.
constexpr std::size_t kMostOpenShards = 256;

}  // namespace

OutputCheckpoint::OutputCheckpoint(std::filesystem::path path, std::size_t shard_count)
    : path_(std::move(path)), name_(path_text(path_.filename())) {
  find_old_files();
  if (shard_count == 1) {
    shards_ = {name_};
    return;
  }
  if (exists(name_)) replace_file(path_);  // Throws if it is protected: it is about to be removed.
  for (std::size_t i = 0; i < shard_count; ++i) {
    shards_.push_back(shard_name(name_, i + 1, shard_count));
  }
  // transformers knows a variant's index by this spelling alone.
  const auto [plain, variant] = split_variant(name_);
  const std::string theirs = add_variant(plain + ".index.json", variant);
  if (!variant.empty() && (is_standard_name(plain) || old_indexes_.contains(theirs))) {
    indexes_.push_back(theirs);
  }
  indexes_.push_back(name_ + ".index.json");
}

std::vector<std::filesystem::path> OutputCheckpoint::files() const {
  std::vector<std::filesystem::path> paths;
  for (const auto* names : {&shards_, &indexes_}) {
    for (const std::string& name : *names) paths.push_back(beside(name));
  }
  return paths;
}

bool OutputCheckpoint::overwrites(const Manifest& source) const {
  std::set<std::optional<FileId>> read{identify_file(path_from_text(source.name))};
  for (const auto& file : source.sources) read.insert(identify_file(path_from_text(file->name())));
  read.erase(std::nullopt);
  const auto is_read = [&](const std::string& name) {
    return read.contains(identify_file(beside(name)));
  };
  const auto unread = std::ranges::find_if_not(old_shards_, is_read);
  if (unread != old_shards_.end() && std::ranges::any_of(old_shards_, is_read)) {
    fail(ErrorKind::invalid_argument,
         "this is only a part of the checkpoint that {} would replace, which also has {}; convert "
         "its index, or write to another name",
         quote(name_), quote(*unread));
  }
  return std::ranges::any_of(shards_, is_read) || std::ranges::any_of(indexes_, is_read) ||
         std::ranges::any_of(stale_files(), is_read);
}

void OutputCheckpoint::refuse_to_break_links() const {
  if (!exists(name_)) return;
  const auto refuse = [this](const std::string& other) {
    fail(ErrorKind::invalid_argument,
         "{} names {}, and would no longer find its tensors there; write to another name",
         quote(other), quote(name_));
  };
  if (!indexes_.empty() && configured_name(beside(".")) == name_) refuse("config.json");
  for (const std::string& other : list_folder(beside("."))) {
    if (old_indexes_.contains(other) || !name_behind_index(other)) continue;
    if (listed_in(other).value_or(Names()).contains(name_)) refuse(other);
  }
}

OutputFile& OutputCheckpoint::add_shard() {
  if (written_.size() > kMostOpenShards) written_.back()->set_aside();
  return *written_.emplace_back(new_file(shards_.at(written_.size())));
}

std::vector<std::filesystem::path> OutputCheckpoint::commit(const std::string& index,
                                                            bool is_in_place) {
  const Files indexes = write_indexes(index);
  for (const auto& file : written_) file->flush();

  const std::shared_ptr<void> turn = lock_folder(beside("."));
  find_old_files();  // Another writer may have had its turn.
  // Shards that take the names of old ones cannot all do so in one step.
  Files unfinished;
  if (!indexes.empty() && std::ranges::any_of(shards_, [&](auto& name) { return exists(name); })) {
    Names shards = old_shards_;
    shards.insert(shards_.begin(), shards_.end());
    Renames renames;
    for (std::size_t i = 0; is_in_place && i < shards_.size(); ++i) {
      renames.emplace_back(written_[i]->hidden_name(), shards_[i]);
    }
    for (std::size_t i = 0; is_in_place && i < indexes_.size(); ++i) {
      renames.emplace_back(indexes[i]->hidden_name(), indexes_[i]);
    }
    unfinished = write_indexes(unfinished_index_text({shards.begin(), shards.end()}, renames));
  }

  const std::shared_ptr<void> deferral = defer_interrupts();
  // The old checkpoint may be the only copy: a kill must not take the rest of the new one too.
  for (const auto& file : written_) file->set_aside();
  for (const auto& file : indexes) file->set_aside();
  for (const auto& file : unfinished) {
    file->commit();
    if (!is_in_place) continue;
    for (const auto& shard : written_) shard->keep();
    for (const auto& each : indexes) each->keep();
  }
  for (const auto& file : written_) file->commit();
  for (const auto& file : indexes) file->commit();
  std::vector<std::filesystem::path> removed;
  for (const std::string& name : stale_files()) remove_file(removed.emplace_back(beside(name)));
  return removed;
}

std::filesystem::path OutputCheckpoint::beside(const std::string& name) const {
  return name == name_ ? path_
                       : std::filesystem::path(path_).replace_filename(path_from_text(name));
}

// A private checkpoint stays private, whatever its files are called now.
std::unique_ptr<OutputFile> OutputCheckpoint::new_file(const std::string& name) const {
  return replace_file(beside(name), old_shards_.empty() ? path_ : beside(*old_shards_.begin()));
}

bool OutputCheckpoint::exists(const std::string& name) const {
  return kind_of(beside(name)) == PathKind::file;
}

// Empty if that file is no index.
std::optional<OutputCheckpoint::Names> OutputCheckpoint::listed_in(const std::string& index) const {
  if (!exists(index)) return std::nullopt;
  Names listed;
  try {
    for (const std::string& shard : read_shard_names(*open_file(beside(index)))) {
      if (auto inside = path_inside_folder(shard)) listed.insert(std::move(*inside));
    }
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::io) throw;
    return std::nullopt;
  }
  return listed;
}

void OutputCheckpoint::find_old_files() {
  old_indexes_.clear();
  old_shards_.clear();
  const auto [plain, variant] = split_variant(name_);
  for (const std::string& index :
       Names{name_ + ".index.json", add_variant(plain + ".index.json", variant)}) {
    const std::optional<Names> listed = listed_in(index);
    if (!listed) continue;
    old_indexes_.insert(index);
    for (const std::string& shard : *listed) {
      if (name_behind_shard(shard) == name_ && exists(shard)) old_shards_.insert(shard);
    }
  }
  if (old_shards_.empty()) return;
  for (const std::string& other : list_folder(beside("."))) {
    if (old_indexes_.contains(other) || !name_behind_index(other)) continue;
    for (const std::string& shard : listed_in(other).value_or(Names())) old_shards_.erase(shard);
  }
}

// In the order of removal: first what a reader would prefer to the new files.
std::vector<std::string> OutputCheckpoint::stale_files() const {
  std::vector<std::string> stale;
  if (indexes_.empty()) {
    stale.assign(old_indexes_.begin(), old_indexes_.end());
  } else if (exists(name_)) {
    stale.push_back(name_);
  }
  const Names kept(shards_.begin(), shards_.end());
  std::ranges::set_difference(old_shards_, kept, std::back_inserter(stale));
  return stale;
}

OutputCheckpoint::Files OutputCheckpoint::write_indexes(const std::string& text) const {
  Files files;
  for (const std::string& name : indexes_) {
    files.emplace_back(new_file(name))->write_at(0, bytes_of(text));
    files.back()->flush();
  }
  return files;
}

}  // namespace tensorlift
