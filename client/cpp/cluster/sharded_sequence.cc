#include "client/cpp/cluster/sharded_sequence.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "absl/hash/hash.h"
#include "client/cpp/copy_sequence.h"
#include "client/cpp/errors.h"
#include "common/random_id.h"
#include "common/status.h"

namespace attnd {
namespace {

// Freeing window pages costs one call for each shard that a window starts in, so decode does it
// only once in this many tokens.
constexpr int64_t kWindowCheckIntervalTokens = 64;

}  // namespace

absl::StatusOr<Shard> Shard::Open(ServerCapacities& candidates,
                                  absl::FunctionRef<ServerPtr()> choose_server, OpenCall call) {
  call.request_id = GenerateRandomId();
  call.count = 1;
  const SequenceCall request = std::move(call);
  while (true) {
    const ServerPtr chosen = choose_server();
    absl::StatusOr<SequenceInfo> info = chosen->session->RunSingleSequenceCall(request);
    if (info.ok())
      return Shard{chosen, std::make_unique<ClientSequence>(chosen->session, *std::move(info))};
    const bool should_fail_over =
        candidates.size() > 1 &&
        (IsSequenceLoss(info.status()) || chosen->health->ConfirmOutage(info.status()));
    if (!should_fail_over) return info.status();
    std::erase_if(candidates,
                  [&](const ServerCapacity& capacity) { return capacity.server == chosen; });
  }
}

uint64_t GetClusterModelId(const ModelSpec& model) {
  return absl::HashOf(model.fingerprint, model.kv_type, model.layers.size());
}

// A sequence that can be sharded gets a handle that no server knows. If another process could adopt
// it by its first shard's handle, that process would miss the other shards.
ShardedSequence::ShardedSequence(std::shared_ptr<const ModelSpec> model, int64_t shard_tokens,
                                 Shard first_shard)
    : model_(std::move(model)),
      shard_tokens_(shard_tokens),
      handle_(shard_tokens > 0 ? GenerateRandomId() : first_shard.sequence->handle) {
  shards_.push_back(std::move(first_shard));
}

int64_t ShardedSequence::GetLength(int64_t layer) const {
  for (const Shard& shard : shards_ | std::views::reverse) {
    if (const int64_t length = shard.GetLength(layer); length > 0) return shard.offset + length;
  }
  return 0;
}

SequenceInfo ShardedSequence::GetCachedInfo() const {
  SequenceInfo info{.handle = handle_,
                    .model = model_->name,
                    .version = version_,
                    .named_tokens = shards_[0].sequence->GetTokenIdCount(),
                    .model_id = GetClusterModelId(*model_)};
  for (int64_t layer = 0; layer < std::ssize(model_->layers); ++layer)
    info.lengths.push_back(GetLength(layer));
  return info;
}

bool ShardedSequence::HasShardOn(const std::string& address) const {
  const auto is_on_server = [&](const Shard& shard) { return shard.server->address == address; };
  return std::ranges::any_of(shards_, is_on_server) ||
         std::ranges::any_of(reserved_shards_, is_on_server);
}

bool ShardedSequence::HasUnreachableShard() const {
  return std::ranges::any_of(
      shards_, [](const Shard& shard) { return shard.server->health->is_unreachable(); });
}

absl::Status ShardedSequence::ClassifyFailure(const Shard& shard, const absl::Status& status) {
  if (status.ok()) return status;
  const ServerPtr server = shard.server;  // MarkLost destroys the shard.
  if (IsSequenceLoss(status)) MarkLost(*server, status);
  ATTND_RETURN_IF_ERROR(loss_status_);
  return server->health->ConfirmOutage(status) ? server->health->MakeOutageError(status) : status;
}

absl::Status ShardedSequence::ClassifyChangeFailure(const Shard& shard,
                                                    const absl::Status& status) {
  const ServerPtr server = shard.server;
  absl::Status classified_status = ClassifyFailure(shard, status);
  if (absl::IsDataLoss(classified_status)) MarkLost(*server, status);
  return classified_status;
}

void ShardedSequence::MarkLost(const ClusterServer& server, const absl::Status& cause) {
  loss_status_.Update(EntryErrorList::FailAllEntries(
      1, Reason::kServerLost,
      absl::StrFormat(
          "the sequence was lost with the server at %s; open a new one and prefill again (%s)",
          EscapeForMessage(server.address), cause.message())));
  ReleaseShards();
}

absl::Status ShardedSequence::FlushPendingChanges() {
  ATTND_RETURN_IF_ERROR(loss_status_);
  for (const Shard& shard : shards_)
    ATTND_RETURN_IF_ERROR(ClassifyFailure(shard, shard.sequence->FlushPendingChange()));
  RemoveEmptyShards();
  return absl::OkStatus();
}

void ShardedSequence::RemoveEmptyShards() {
  while (shards_.size() > 1 && shards_.back().GetMaxLength() == 0 &&
         !shards_.back().sequence->HasPendingChange()) {
    if (shards_.back().is_reserved)
      reserved_shards_.insert(reserved_shards_.begin(), std::move(shards_.back()));
    shards_.pop_back();
  }
  if (tree_begin_ && GetMaxLength() <= tree_begin_) tree_begin_.reset();
}

absl::StatusOr<SequenceInfo> ShardedSequence::FetchInfo(bool include_outline) {
  if (include_outline && shards_.size() > 1) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the sequence has %d shards; expected 1 (to move a sharded sequence, drain its server)",
        shards_.size()));
  }
  int64_t min_truncate = min_truncate_;
  std::optional<SequenceOutline> outline;
  for (const Shard& shard : shards_) {
    ClientSequence& sequence = *shard.sequence;
    absl::StatusOr<SequenceInfo> shard_info =
        include_outline ? sequence.RunCall(GetOutlineCall{{sequence.handle}})
                        : sequence.RunCall(GetCall{{sequence.handle}});
    ATTND_RETURN_IF_ERROR(ClassifyFailure(shard, shard_info.status()));
    shard.server->health->RecordSuccess();
    if (shard_info->min_truncate > 0)
      min_truncate = Max(min_truncate, shard.offset + shard_info->min_truncate);
    outline = std::move(shard_info->outline);
    // A different version means that another process has truncated the shard.
    if (shard_info->version != sequence.GetVersion()) ++version_;
    sequence.UpdateFromReply(*shard_info);
    sequence.ResumeLeaseRenewal();
  }
  for (const Shard& shard : reserved_shards_) shard.sequence->ResumeLeaseRenewal();
  SequenceInfo info = GetCachedInfo();
  info.min_truncate = min_truncate;
  info.outline = std::move(outline);
  return info;
}

absl::StatusOr<std::unique_ptr<ShardedSequence>> ShardedSequence::Fork() {
  std::unique_ptr<ShardedSequence> child;
  for (const Shard& shard : shards_) {
    absl::StatusOr<SequenceInfo> info =
        shard.sequence->RunCall(ForkCall{{shard.sequence->handle}, GenerateRandomId()});
    ATTND_RETURN_IF_ERROR(ClassifyFailure(shard, info.status()));
    Shard child_shard{
        .server = shard.server,
        .sequence = std::make_unique<ClientSequence>(shard.server->session, *std::move(info)),
        .offset = shard.offset,
        .last_window_check_position = shard.last_window_check_position};
    if (child == nullptr) {
      child = std::make_unique<ShardedSequence>(model_, shard_tokens_, std::move(child_shard));
      child->min_truncate_ = min_truncate_;
    } else {
      child->shards_.push_back(std::move(child_shard));
    }
  }
  return child;
}

absl::Status ShardedSequence::CheckChangePreconditions(bool is_retry, uint64_t expected_version) {
  // A retry flushes its own shard's pending change, and then finishes the rest of its work.
  ATTND_RETURN_IF_ERROR(is_retry ? loss_status_ : FlushPendingChanges());
  if (expected_version == version_) return absl::OkStatus();
  return EntryErrorList::FailAllEntries(
      1, Reason::kWrongPosition,
      absl::StrFormat("version is %d; expected the sequence's version, %d", expected_version,
                      version_));
}

absl::Status ShardedSequence::ExtendTokenIds(const ExtendCall& call) {
  const ExtendCall::Entry& extension = call.entries[0];
  // An extension has no request ID, so a retry is recognized by its contents.
  const size_t hash =
      absl::HashOf(extension.version, extension.position, extension.ids, extension.stop_caching);
  const bool is_retry = hash == last_change_hash_;
  ATTND_RETURN_IF_ERROR(CheckChangePreconditions(is_retry, extension.version));
  const Shard& shard = shards_[0];
  if (!is_retry) shard.sequence->SetPendingChange(extension);
  last_change_hash_ = hash;
  absl::Status status = ClassifyChangeFailure(shard, shard.sequence->FlushPendingChange());
  // If this call certainly registered no IDs, then a new call can have the same contents.
  if (status.ok() ? extension.ids.empty() : !IsOutcomeUnknown(status)) last_change_hash_.reset();
  return status;
}

absl::Status ShardedSequence::Truncate(const TruncateCall& call) {
  const TruncateCall::Entry& truncation = call.entries[0];
  const size_t hash = absl::HashOf(call.request_id);
  const bool is_retry = hash == last_change_hash_;
  ATTND_RETURN_IF_ERROR(CheckChangePreconditions(is_retry, truncation.version));
  if (truncation.layer) {
    RollBackLayer(*truncation.layer, truncation.length);
    return FlushPendingChanges();
  }
  if (!truncation.path && truncation.length >= 0 && truncation.length < min_truncate_) {
    return EntryErrorList::FailAllEntries(
        1, Reason::kRecycled,
        absl::StrFormat("length is %d; expected at least %d (min_truncate: a sliding window has "
                        "freed earlier tokens)",
                        truncation.length, min_truncate_));
  }
  // The shard that will become the last one decides whether the truncation succeeds.
  size_t shard_index = shards_.size() - 1;
  while (shard_index > 0 && !truncation.path && shards_[shard_index].offset >= truncation.length)
    --shard_index;
  const Shard& shard = shards_[shard_index];
  if (!is_retry) {
    TruncateCall::Entry shard_truncation = truncation;
    if (!truncation.path) shard_truncation.length -= shard.offset;
    shard.sequence->SetPendingChange(std::move(shard_truncation));
    last_change_hash_ = hash;
  }
  ATTND_RETURN_IF_ERROR(ClassifyChangeFailure(shard, shard.sequence->FlushPendingChange()));
  return FinishTruncation(truncation, shard_index);
}

absl::Status ShardedSequence::FinishTruncation(const TruncateCall::Entry& truncation,
                                               size_t shard_index) {
  if (shard_index > 0) {
    // The first shard keeps all its tokens, but must drop the IDs of the removed ones.
    const int64_t token_id_count =
        truncation.path ? tree_begin_.value_or(GetMaxLength()) : truncation.length;
    const absl::Status status =
        shards_[0].sequence->ApplyChange(TruncateCall::Entry{.length = token_id_count});
    ATTND_RETURN_IF_ERROR(ClassifyChangeFailure(shards_[0], status));
  }
  shards_.resize(shard_index + 1);
  if (truncation.path || GetMaxLength() == truncation.length) tree_begin_.reset();
  RemoveEmptyShards();
  if (!truncation.path) reserved_shards_.clear();
  ++version_;
  return absl::OkStatus();
}

void ShardedSequence::RollBackLayer(int64_t layer, int64_t length) {
  if (!loss_status_.ok()) return;
  for (const Shard& shard : shards_) {
    const int64_t shard_length = Max(0, length - shard.offset);
    if (shard.GetLength(layer) <= shard_length || shard.sequence->HasPendingChange()) continue;
    shard.sequence->SetPendingChange(TruncateCall::Entry{.length = shard_length, .layer = layer});
    shard.sequence->FlushPendingChange().IgnoreError();
  }
  RemoveEmptyShards();
}

absl::StatusOr<Shard> ShardedSequence::OpenNextShard(int64_t token_count, ServerSet& servers,
                                                     ServerCapacities& candidates) const {
  if (candidates.empty()) {
    ATTND_ASSIGN_OR_RETURN(candidates, servers.QueryCapacity(*model_));
    // The last shard will fill up first, so its remaining tokens do not count as free.
    for (ServerCapacity& capacity : candidates) {
      if (capacity.server == shards_.back().server)
        capacity.free_tokens -= Max(0, shard_tokens_ - shards_.back().GetMaxLength());
    }
  }
  const auto choose_server = [&] { return ChooseServerForShard(candidates, token_count); };
  return Shard::Open(candidates, choose_server, {.model = model_->name});
}

absl::Status ShardedSequence::AddShardsForAppend(const StepEntry& append, ServerSet& servers,
                                                 ServerCapacities& candidates) {
  if (shard_tokens_ == 0 || tree_begin_) return absl::OkStatus();
  const int64_t append_end = append.position + append.tokens;
  const bool is_tree = !append.layout.parents.empty();
  const std::vector<Range>& spans = append.layout.spans;
  auto span = spans.begin();
  int64_t boundary = GetMaxLength();
  while (true) {
    boundary = Max(boundary, shards_.back().offset + shard_tokens_);
    // A boundary inside a bidirectional span moves to the span's end.
    while (span != spans.end() && append.position + span->end <= boundary) ++span;
    if (span != spans.end() && append.position + span->begin < boundary)
      boundary = append.position + span->end;
    if (boundary >= append_end || (is_tree && boundary > append.position)) return absl::OkStatus();
    if (reserved_shards_.empty()) {
      ATTND_ASSIGN_OR_RETURN(Shard shard, OpenNextShard(shard_tokens_, servers, candidates));
      reserved_shards_.push_back(std::move(shard));
    }
    shards_.push_back(std::move(reserved_shards_.front()));
    reserved_shards_.erase(reserved_shards_.begin());
    shards_.back().offset = boundary;
  }
}

absl::Status ShardedSequence::FreeExpiredWindowPages(const StepEntry& append) {
  if (shards_.size() < 2 || append.tokens == 0 || append.position < GetMaxLength())
    return absl::OkStatus();
  // No later query precedes the end of the shortest layer.
  int64_t position = append.position;
  for (int64_t layer = 0; layer < std::ssize(model_->layers); ++layer)
    position = Min(position, GetLength(layer));
  for (size_t index = 0; index + 1 < shards_.size() && shards_[index + 1].offset <= position;
       ++index) {
    Shard& shard = shards_[index];
    if (position < shard.last_window_check_position + kWindowCheckIntervalTokens) continue;
    // Returns whether the layer's window start has moved through this shard since the last check.
    const auto has_expired_tokens = [&](const Layer& layer) {
      const int64_t retained_tokens =
          model_->rewind - 1 +
          Min(layer.window.value_or(kMaxSequenceTokens), layer.chunk.value_or(kMaxSequenceTokens));
      return position - retained_tokens > shard.offset &&
             shard.last_window_check_position - retained_tokens < shards_[index + 1].offset;
    };
    if (std::ranges::any_of(model_->layers, has_expired_tokens)) {
      // Set a conservative bound first, because the server may free pages and its reply be lost.
      const int64_t old_min_truncate =
          std::exchange(min_truncate_, Max(min_truncate_, position - model_->rewind));
      const absl::StatusOr<SequenceInfo> info = shard.sequence->RunCall(ReserveCall{
          {{.sequence = shard.sequence->handle, .context_position = position - shard.offset}}});
      ATTND_RETURN_IF_ERROR(ClassifyFailure(shard, info.status()));
      min_truncate_ =
          Max(old_min_truncate, info->min_truncate > 0 ? shard.offset + info->min_truncate : 0);
    }
    shard.last_window_check_position = position;
  }
  return absl::OkStatus();
}

void ShardedSequence::RecordAppend(const StepEntry& append) {
  if (append.tokens == 0) return;
  tree_begin_ = append.layout.parents.empty() ? std::nullopt : std::optional(append.position);
}

absl::Status ShardedSequence::ReserveTokens(int64_t token_count, ServerSet& servers) {
  ATTND_RETURN_IF_ERROR(CheckRange("tokens", token_count, 0, kMaxSequenceTokens - GetMaxLength()));
  const auto reserve_in_shard = [&](const Shard& shard, int64_t shard_token_count) {
    const absl::StatusOr<SequenceInfo> info = shard.sequence->RunCall(
        ReserveCall{{{.sequence = shard.sequence->handle, .token_count = shard_token_count}}});
    return ClassifyFailure(shard, info.status());
  };
  const int64_t last_shard_token_count =
      shard_tokens_ == 0 ? token_count
                         : Min(token_count, Max(0, shard_tokens_ - shards_.back().GetMaxLength()));
  const size_t old_reserved_count = reserved_shards_.size();
  ServerCapacities candidates;
  absl::Status status;
  int64_t remaining_count = token_count - last_shard_token_count;
  for (size_t index = 0; status.ok() && remaining_count > 0; ++index) {
    const int64_t shard_token_count = Min(shard_tokens_, remaining_count);
    remaining_count -= shard_token_count;
    if (index == reserved_shards_.size()) {
      absl::StatusOr<Shard> shard = OpenNextShard(shard_token_count, servers, candidates);
      status = shard.status();
      if (!shard.ok()) break;
      reserved_shards_.push_back(*std::move(shard));
      reserved_shards_.back().is_reserved = true;
    }
    status = reserve_in_shard(reserved_shards_[index], shard_token_count);
  }
  if (status.ok()) status = reserve_in_shard(shards_.back(), last_shard_token_count);
  if (!status.ok() && reserved_shards_.size() > old_reserved_count)
    reserved_shards_.resize(old_reserved_count);
  return status;
}

absl::Status ShardedSequence::MigrateShardsFrom(const std::string& address, ServerSet& servers) {
  std::erase_if(reserved_shards_,
                [&](const Shard& shard) { return shard.server->address == address; });
  for (Shard& shard : shards_) {
    if (shard.server->address != address) continue;
    // The copy would fail too, but checking here avoids a capacity query for each retry.
    if (shard.sequence->GetMinLength() < shard.GetMaxLength()) {
      return EntryErrorList::FailAllEntries(
          1, Reason::kMidPass,
          "a sequence is in the middle of a forward pass, so it cannot be moved");
    }
    ATTND_ASSIGN_OR_RETURN(ServerCapacities candidates, servers.QueryCapacity(*model_));
    const ServerPtr destination = ChooseServerForShard(candidates, shard.GetMaxLength());
    ATTND_ASSIGN_OR_RETURN(shard.sequence,
                           CopySequenceToSession(*shard.sequence, destination->session, *model_));
    const ServerPtr source = std::exchange(shard.server, destination);
    // This flushes the old shard's release, so that it is freed before the drain returns.
    source->session->GetReadyService().IgnoreError();
  }
  return absl::OkStatus();
}

void ShardedSequence::StopLeaseRenewal() {
  for (const std::vector<Shard>* shards : {&shards_, &reserved_shards_}) {
    for (const Shard& shard : *shards) shard.sequence->StopLeaseRenewal(/*should_release=*/false);
  }
}

void ShardedSequence::ReleaseShards() {
  for (std::vector<Shard>* shards : {&shards_, &reserved_shards_}) {
    // A ClientSequence's destructor releases it only if its lease is being renewed.
    for (const Shard& shard : *shards) shard.sequence->ResumeLeaseRenewal();
    shards->clear();
  }
}

}  // namespace attnd
