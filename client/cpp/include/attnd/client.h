// The C++ client of attnd.
//
// A Client connects to one or more servers and creates Models. A Model opens Sequences, each of
// which is one context's KV cache on a server, and runs steps on them. A *step* is one layer's
// attention for a batch of sequences. A *forward pass* takes the same new tokens through every
// layer. The library tracks positions, versions and request IDs, splits a large step into pipelined
// chunks, rolls back a failed step, renews leases and reconnects. A frontend with its own block
// tables uses a BlockPool instead of sequences. attnd/embedded.h has a Client that needs no server.
//
// Every class is thread-safe, but a sequence runs one step at a time.
//
// Any function that contacts a server can fail with these codes, besides those that it lists:
//  - UNAVAILABLE if the server is unreachable, or DEADLINE_EXCEEDED if it does not reply in time.
//  - UNAUTHENTICATED if the server rejects the auth token.
//  - NOT_FOUND if a sequence was released, its lease expired, or its server restarted. A cluster
//    client returns DATA_LOSS for a sequence that its server has lost.
//  - FAILED_PRECONDITION in a process that was forked after the client connected.
// FaultsOf(status) lists the batch entries that caused an error, each with a Reason.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "common/net/credentials.h"
#include "proto/api/entry_error.h"
#include "proto/api/service.h"

namespace attnd {

class ClientBlockPool;
class Cluster;
class StepFuture;
class Session;
struct ClientSequence;

// One context's KV cache on a server. The client renews the sequence's lease in the background, and
// the destructor releases it. A moved-from Sequence may only be assigned to or destroyed.
//
// Unless its comment says otherwise, a function first waits for the steps that Model::Start has
// queued on the sequence. If Truncate, KeepPath or ExtendTokens fails with an unknown outcome, such
// as a timeout, the client resends it before the sequence's next use, so do not repeat it.
class Sequence {
 public:
  Sequence(Sequence&&) noexcept;
  Sequence& operator=(Sequence&&) noexcept;
  ~Sequence();

  // The string that identifies the sequence to Model::Adopt, in any process. It does not wait.
  const std::string& handle() const;
  // Returns the number of tokens in `layer`, or INVALID_ARGUMENT if the model has no such layer.
  absl::StatusOr<int64_t> Length(int64_t layer) const;
  // Returns the shortest length that Truncate accepts. It is 0 until a sliding window frees tokens.
  absl::StatusOr<int64_t> MinTruncate();

  // Waits for the queued steps and finishes any rollback, so that another process can safely adopt
  // the sequence. Returns ABORTED, once, if a step failed and PendingStep::Wait has not returned
  // that failure.
  absl::Status Synchronize();
  // Records that a wrapper rejected a step with K and V before calling Model::Run. As after any
  // failed step, the token IDs that were registered for it then stay out of the prefix cache. It
  // does not wait.
  void RecordRejectedStep(int64_t layer);

  // Returns a copy that shares this sequence's pages until either one writes to them. Returns
  // FAILED_PRECONDITION in the middle of a forward pass, and ABORTED as Synchronize does.
  absl::StatusOr<Sequence> Fork();
  // Keeps at most `length` tokens in every layer. It also drops the later token IDs and frees the
  // reserved pages. Returns FAILED_PRECONDITION if `length` is below MinTruncate().
  absl::Status Truncate(int64_t length);
  // Keeps one path of the speculation tree that the sequence ends in, and drops the other nodes.
  // The tree must have gone through every layer, or the result is FAILED_PRECONDITION. `nodes` must
  // start at a root, each being the parent of the next, or the result is INVALID_ARGUMENT. Returns
  // ABORTED as Synchronize does.
  absl::Status KeepPath(std::vector<int64_t> nodes);
  // Registers the IDs of the tokens that follow those already registered, so that their pages can
  // enter the prefix cache. It may be called before or after the tokens are appended. Returns
  // FAILED_PRECONDITION if the model has no fingerprint, and ABORTED as Synchronize does.
  absl::Status ExtendTokens(std::vector<uint32_t> ids);
  // Returns the number of token IDs that Model::OpenSequence and ExtendTokens have registered.
  absl::StatusOr<int64_t> NamedTokens();
  // Allocates pages for `tokens` more tokens, so that appending them cannot find the cache full.
  // Returns RESOURCE_EXHAUSTED if they do not fit.
  absl::Status Reserve(int64_t tokens);
  // Frees the sequence on the server. If that fails, the client retries it in the background.
  absl::Status Release();
  // Releases the sequence without waiting for its steps or the server. Queued steps may fail.
  void ReleaseInBackground();
  // Stops renewing the lease and returns the handle. Another client must adopt the sequence before
  // the lease expires. If Synchronize fails, this releases the sequence instead, so that no adopter
  // continues from a failed step. Call Synchronize first to get that error and keep the sequence.
  const std::string& Detach();

 private:
  friend class Model;
  Sequence(std::shared_ptr<Session> session, SequenceInfo info);
  explicit Sequence(std::unique_ptr<ClientSequence> state);

  std::unique_ptr<ClientSequence> state_;
};

// The arguments of one step. Each tensor is [tokens, heads, dim], with the sequences' tokens
// concatenated in order.
//
// With K and V, the step appends tokens. With Q, it computes attention, and the queries take the
// last stored positions. A layer with `v_from_k` takes no V. A layer with `kv_from_layer` takes
// only Q, and the queries take that layer's own next positions.
struct StepArgs {
  Phase phase = Phase::kDecode;
  int64_t layer = 0;
  std::vector<Sequence*> sequences;
  // The token count of each sequence. If it is empty, a single sequence takes all the tokens, and
  // several sequences take one each.
  std::vector<int64_t> counts;
  std::optional<TensorView> q;
  std::optional<TensorView> k;
  std::optional<TensorView> v;
  StepOutput output;  // Required with Q.
  // Empty, or each sequence's attention pattern: a tree, bidirectional spans or explicit positions.
  std::vector<TokenLayout> layouts;
  // The trailing (RoPE) dimensions of each head, if `q` or `k` has only the leading dimensions.
  std::optional<TensorView> q_rope;
  std::optional<TensorView> k_rope;
  std::vector<float> sinks;  // One logit for each query head, for a layer with `sinks_per_step`.
  bool omit_sink = false;    // Leaves the sink out of the softmax, for outputs that will be merged.
  // For a layer with `kv_from_layer`: the queries take the source layer's last positions instead,
  // as in Model::Query.
  bool at_end = false;
};

// A step that Model::Start has queued. Its tensors must stay valid until it ends, so the destructor
// calls Join. A moved-from PendingStep may only be assigned to or destroyed.
class PendingStep {
 public:
  PendingStep(PendingStep&&) noexcept;
  PendingStep& operator=(PendingStep) noexcept;
  ~PendingStep();

  // Whether the step has ended or was cancelled before it started. It does not block.
  bool done() const;
  // Waits for the step and returns its result, with the errors of Model::Run.
  absl::StatusOr<StepTimes> Wait();
  // Waits for the step without consuming a failure, so each sequence's next step returns ABORTED.
  void Join() const;
  // Does not block. Unless the step succeeds first, it fails with CANCELLED and is rolled back.
  void Cancel() const;

 private:
  friend class Model;
  PendingStep(std::shared_ptr<Session> session, std::shared_ptr<StepFuture> future);

  std::shared_ptr<Session> session_;
  std::shared_ptr<StepFuture> future_;
};

// The rows of one forward pass on a block pool. A row is one request, whose last
// `query_counts[row]` tokens are new.
struct BatchTables {
  // Row-major [rows, blocks]. Position p of a row is in the block at index p / block_tokens.
  // Entries past a row's context, or before every window of the group, are ignored.
  std::span<const int32_t> block_tables;
  std::span<const int32_t> context_lengths;  // They include the new tokens.
  std::span<const int32_t> query_counts;
  int64_t group = 0;
};

// The arguments of one step on a block pool. They have the same meaning as in StepArgs.
struct LayerArgs {
  int64_t layer = 0;
  std::optional<TensorView> q;
  std::optional<TensorView> k;
  std::optional<TensorView> v;
  StepOutput output;  // Required with Q.
  std::optional<TensorView> q_rope;
  std::optional<TensorView> k_rope;
  std::vector<float> sinks;
};

// The block tables of one forward pass and layer group. Copies are cheap.
class BatchPlan {
 public:
  // Stores the K and V of every row, and then computes attention for Q. `args.layer` must be in the
  // plan's group. The first step also sends the tables. Returns INVALID_ARGUMENT for a wrong block
  // ID or shape, which changes nothing. After any other failure, the slots of the step's new tokens
  // have unspecified contents.
  absl::StatusOr<StepTimes> RunLayer(const LayerArgs& args) const;

 private:
  friend class BlockPool;
  struct State;

  explicit BatchPlan(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

// A fixed number of KV cache blocks, which the caller assigns to requests. The client renews the
// pool's lease, and releases the pool when its last copy and its last plan have been destroyed.
//
// Calls return NOT_FOUND once the pool is lost: it was released, its lease expired, or its server
// restarted. The client also releases the pool if a call that writes to it gets no reply, because
// the server could run that call late and overwrite newer tokens.
class BlockPool {
 public:
  int64_t block_count() const;
  // The cache memory that one block occupies.
  int64_t block_bytes() const;

  // Checks the lengths and copies the tables, without calling the server. Returns INVALID_ARGUMENT
  // if the sizes disagree, or if a length or the group is out of range.
  absl::StatusOr<BatchPlan> PlanBatch(const BatchTables& batch) const;
  // Copies tokens' K and V in every layer of a group. A slot is block * block_tokens + offset. The
  // destinations must be distinct, and none may also be a source.
  absl::Status CopySlots(std::vector<int64_t> source_slots, std::vector<int64_t> destination_slots,
                         int64_t group = 0) const;
  // Frees the pool on the server. If the server is unreachable, the client retries in the
  // background, and this still returns OK.
  absl::Status Release() const;
  // Releases the pool without waiting for the server.
  void ReleaseInBackground() const;

 private:
  friend class Model;
  explicit BlockPool(std::shared_ptr<ClientBlockPool> state) : state_(std::move(state)) {}

  std::shared_ptr<ClientBlockPool> state_;
};

// A model's attention layers, as registered on the server. Copies are cheap.
//
// A Model stays valid when the server restarts: the next call that needs the model creates it
// again. Calls return NOT_FOUND if it was deleted, and FAILED_PRECONDITION if the server now has a
// different model with its name.
class Model {
 public:
  const ModelSpec& spec() const { return *spec_; }

  // Opens a sequence and registers the token IDs of `prefix`. The sequence starts with the cached
  // part of the prefix, which never includes its last token, and Sequence::Length gives the size of
  // that part. Returns FAILED_PRECONDITION if there are IDs and the model has no fingerprint, and
  // RESOURCE_EXHAUSTED if the limit on sequences has been reached.
  absl::StatusOr<Sequence> OpenSequence(Prefix prefix = {}) const;
  // Returns the number of cached tokens that OpenSequence(prefix) would start with now.
  absl::StatusOr<int64_t> MatchPrefix(Prefix prefix) const {
    return RunPrefixCall(PrefixCall::Operation::kMatch, std::move(prefix));
  }
  // Protects the part of `prefix` that is now cached from eviction, until this client unpins it or
  // is destroyed. Returns the number of pinned tokens, or RESOURCE_EXHAUSTED at the limit on pins.
  absl::StatusOr<int64_t> PinPrefix(Prefix prefix) const {
    return RunPrefixCall(PrefixCall::Operation::kPin, std::move(prefix));
  }
  // Removes this client's pin, and returns the number of tokens that it covered. `prefix` must have
  // the IDs and salt that were pinned; any other prefix is ignored.
  absl::StatusOr<int64_t> UnpinPrefix(Prefix prefix) const {
    return RunPrefixCall(PrefixCall::Operation::kUnpin, std::move(prefix));
  }
  // Takes ownership of an existing sequence, usually one that another process has detached. Returns
  // NOT_FOUND for an unknown handle, and INVALID_ARGUMENT for a sequence of another model.
  absl::StatusOr<Sequence> Adopt(const std::string& handle) const;
  // Returns a new sequence with the K, V and token IDs of `source`, which may be on another server.
  // Returns FAILED_PRECONDITION if the source is in the middle of a forward pass, has more than one
  // shard, or has a model that differs from this one. Returns RESOURCE_EXHAUSTED if the copy does
  // not fit, and ABORTED as Sequence::Synchronize does.
  absl::StatusOr<Sequence> CopySequence(Sequence& source) const;
  // Returns the number of tokens that a new sequence could now append in one forward pass.
  absl::StatusOr<int64_t> FreeTokens() const;
  // Returns the length that a new sequence could now reach in short forward passes. It can exceed
  // FreeTokens(), because sliding windows free pages between passes.
  absl::StatusOr<int64_t> FreeContextTokens() const;

  // Reserves a pool of `block_count` blocks. Every layer must be in exactly one of `groups`; a
  // single group with no layers listed has them all. A block holds one group at a time, so it costs
  // the largest group's bytes. Returns RESOURCE_EXHAUSTED if the pool does not fit in the cache or
  // the tenant's quota, and UNIMPLEMENTED for a cluster client.
  absl::StatusOr<BlockPool> ReserveBlockPool(int64_t block_count, std::vector<BlockGroup> groups = {
                                                                      {.block_tokens = 64}}) const;
  // Returns the largest `block_count` that ReserveBlockPool would accept now.
  absl::StatusOr<int64_t> GetMaxBlockCount(std::vector<BlockGroup> groups = {
                                               {.block_tokens = 64}}) const;

  // Runs one step and returns its queue and kernel times. The sequences must be distinct and belong
  // to this model. The step is atomic: after a failure, every sequence has its earlier length.
  //  - INVALID_ARGUMENT: a layer index, count or shape is wrong, or an input is not finite.
  //  - RESOURCE_EXHAUSTED: the cache, the tenant's quota or the server's queue is full.
  //  - FAILED_PRECONDITION: a sequence's state does not allow the step. FaultsOf gives the reason.
  //  - ABORTED: an earlier step failed, as described for Start.
  absl::StatusOr<StepTimes> Run(const StepArgs& args) const;
  // Queues a step and returns without waiting. The tensors must stay valid until the step ends. A
  // sequence's steps run in the order in which they were started.
  //
  // The step fails with ABORTED if an earlier step of one of its sequences fails, unless
  // PendingStep::Wait had already returned that failure when this step was started. `on_success`
  // runs on the step's thread, before the step counts as done.
  PendingStep Start(StepArgs args, std::function<void()> on_success = {}) const;

  // The next four functions are the common forms of Run, with its preconditions and errors.

  // Appends tokens to one sequence and computes their attention.
  absl::StatusOr<StepTimes> Prefill(int64_t layer, Sequence& sequence, TensorView q, TensorView k,
                                    TensorView v, StepOutput output) const {
    return Run({Phase::kPrefill, layer, {&sequence}, {}, q, k, v, output});
  }
  // Appends one token to each sequence and computes its attention.
  absl::StatusOr<StepTimes> Decode(int64_t layer, std::vector<Sequence*> sequences, TensorView q,
                                   TensorView k, TensorView v, StepOutput output) const {
    return Run({Phase::kDecode, layer, std::move(sequences), {}, q, k, v, output});
  }
  // Appends tokens to one sequence without computing attention.
  absl::StatusOr<StepTimes> Append(int64_t layer, Sequence& sequence, TensorView k,
                                   TensorView v) const {
    return Run({Phase::kPrefill, layer, {&sequence}, {}, std::nullopt, k, v});
  }
  // Computes attention without appending. The queries take each sequence's last stored positions.
  absl::StatusOr<StepTimes> Query(int64_t layer, std::vector<Sequence*> sequences, TensorView q,
                                  StepOutput output) const {
    return Run({.layer = layer,
                .sequences = std::move(sequences),
                .q = q,
                .output = output,
                .at_end = true});
  }

 private:
  friend class Client;
  Model(std::shared_ptr<Session> session, ModelInfo info);

  absl::StatusOr<ModelInfo> EnsureExists() const;
  absl::StatusOr<int64_t> RunPrefixCall(PrefixCall::Operation operation, Prefix prefix) const;
  absl::StatusOr<BlockPoolInfo> RunBlockPoolCall(const BlockPoolCall& call) const;
  static absl::StatusOr<std::vector<ClientSequence*>> GetClientSequences(const StepArgs& args);

  std::shared_ptr<Session> session_;
  std::shared_ptr<const ModelSpec> spec_;
  // The server's ID for the last model that was found to equal `spec_`.
  std::shared_ptr<std::atomic<uint64_t>> verified_model_id_;
};

struct ConnectOptions {
  // The longest wait for any one reply. It must be from 1 ms to 365 days.
  std::chrono::milliseconds timeout = std::chrono::minutes(2);
  // The auth token. It requires `tls`, unless the server is on this machine.
  std::string token;
  // Enables TLS. Without a CA, the system's root certificates are trusted. The certificate and key
  // are for mutual TLS.
  std::optional<TlsFiles> tls;
  // Whether to use shared memory, if the server is on this machine and offers it.
  bool shared_memory = true;
  // The name that the server's certificate must have. The default is the address's host.
  std::string server_name;
};

// Service discovery for a cluster client. Client::ConnectAll supplies one that uses DNS and gRPC.
// The client never runs two of these functions concurrently.
struct ServerList {
  // Returns the servers' current addresses.
  std::function<absl::StatusOr<std::vector<std::string>>()> look_up;
  // Returns a connection to `address` without blocking. With `is_probe`, the connection is for
  // health checks, and should time out within a few seconds.
  std::function<absl::StatusOr<std::shared_ptr<Service>>(const std::string& address, bool is_probe)>
      dial;
};

// A connection to one server, or to a cluster of servers. Copies share the connection, which stays
// open as long as any Model or Sequence that was created through it.
class Client {
 public:
  // Connects to `address`, which is HOST:PORT or unix:PATH. Returns UNAVAILABLE immediately if
  // nothing listens there, and INVALID_ARGUMENT for invalid options.
  static absl::StatusOr<Client> Connect(const std::string& address,
                                        const ConnectOptions& options = {});
  // Returns a client that calls `service` directly, such as an Engine in this process. `service`
  // must not be null. Fails if its GetInfo does.
  static absl::StatusOr<Client> Over(std::shared_ptr<Service> service);

  // Returns a cluster client, which uses several servers as one. A host name stands for all its
  // addresses, and is resolved again as sequences are placed. With a positive `split`, sequences
  // are sharded: after every `split` tokens, a sequence continues in a new shard on the server with
  // the most free capacity. Returns INVALID_ARGUMENT if `addresses` is empty or malformed or
  // `split` is out of range, and UNAVAILABLE if no server responds.
  static absl::StatusOr<Client> ConnectAll(const std::vector<std::string>& addresses,
                                           const ConnectOptions& options = {}, int64_t split = 0);
  // Like ConnectAll, but with the caller's service discovery.
  static absl::StatusOr<Client> OverAll(ServerList servers, int64_t split = 0);

  // The next four functions return FAILED_PRECONDITION unless this is a cluster client.

  // Returns the addresses of the servers that respond, or UNAVAILABLE if none does.
  absl::StatusOr<std::vector<std::string>> Servers() const;
  // Returns the server address of each of the sequence's shards, in token order.
  absl::StatusOr<std::vector<std::string>> ServersOf(const Sequence& sequence) const;
  // Stops placing sequences on the server, and moves this client's sequences off it, each between
  // two forward passes. Returns NOT_FOUND for an unknown address. Returns FAILED_PRECONDITION if
  // none of the remaining sequences becomes movable within `timeout`; the server stays drained.
  absl::Status Drain(const std::string& address,
                     std::chrono::milliseconds timeout = std::chrono::minutes(1)) const;
  // Allows placement on a drained server again. Returns NOT_FOUND for an unknown address.
  absl::Status Undrain(const std::string& address) const;

  // Describes the server. A cluster client sums the sizes and counts of its servers.
  absl::StatusOr<ServerInfo> GetInfo() const;
  // Creates a model, or returns the existing one if it is identical. Returns ALREADY_EXISTS if a
  // different model has the name, and INVALID_ARGUMENT if `spec` is invalid.
  absl::StatusOr<Model> CreateModel(const ModelSpec& spec) const;
  // Returns an existing model, or NOT_FOUND.
  absl::StatusOr<Model> GetModel(const std::string& name) const;
  // Describes each model of this client's tenant.
  absl::StatusOr<std::vector<ModelInfo>> ListModels() const;
  // Ignores an unknown name. Returns FAILED_PRECONDITION if the model has sequences or pools.
  absl::Status DeleteModel(const std::string& name) const;

  // Returns whether calls use shared memory instead of gRPC. It is false for a cluster client.
  bool SharesMemory() const;
  // Allocates uninitialized tensor memory, aligned to 64 bytes. It is shared memory if possible,
  // from which the server can read inputs without a copy, and heap memory otherwise. Returns
  // INVALID_ARGUMENT unless `bytes` is from 0 to 2^46, and RESOURCE_EXHAUSTED if allocation fails.
  absl::StatusOr<std::shared_ptr<std::byte>> Allocate(int64_t bytes) const;

  // Computes attention over the given tensors, with no model or sequence. Returns INVALID_ARGUMENT
  // if the shapes disagree, or if the inputs have more than kMaxMessageBytes.
  // Returns RESOURCE_EXHAUSTED if the server lacks memory or its queue is full.
  absl::StatusOr<StepTimes> Attention(const AttentionArgs& args) const;

 private:
  explicit Client(std::shared_ptr<Session> session) : session_(std::move(session)) {}

  absl::StatusOr<Model> RunSingleModelCall(const ModelCall& call) const;
  absl::StatusOr<Cluster*> GetReadyCluster() const;

  std::shared_ptr<Session> session_;
  Cluster* cluster_ = nullptr;  // The session's service, or null if this is not a cluster client.
};

}  // namespace attnd
