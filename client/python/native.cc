// The extension module attnd._native, which binds the C++ client's classes. Every call that may
// block releases the GIL, and an error status is raised as attnd.Error.
//
// After a change to a binding, regenerate attnd/_native.pyi as tests/client/test_binding.py says.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/chrono.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "attnd/client.h"
#include "attnd/embedded.h"
#include "client/python/arrays.h"
#include "client/python/blocking.h"
#include "client/python/structs.h"
#include "common/flags/byte_size.h"
#include "common/status.h"

namespace attnd {
namespace {

namespace nb = nanobind;
using nb::literals::operator""_a;

[[noreturn]] void RaiseError(const absl::Status& status) {
  const nb::module_ errors = nb::module_::import_("attnd._errors");
  nb::list faults;
  for (const Fault& fault : FaultsOf(status)) {
    faults.append(errors.attr("Fault")("entry"_a = fault.entry, "reason"_a = NameOf(fault.reason),
                                       "position"_a = fault.position, "version"_a = fault.version));
  }
  const nb::object type = errors.attr("Error");
  const std::string message(status.message());
  PyErr_SetObject(type.ptr(), type(absl::StatusCodeToString(status.code()), message, faults).ptr());
  throw nb::python_error();
}

void RaiseIfError(const absl::Status& status) {
  if (!status.ok()) RaiseError(status);
}

template <class T>
T ValueOrRaise(absl::StatusOr<T> result) {
  RaiseIfError(result.status());
  return *std::move(result);
}

// Wraps an object that keeps a connection open in a Holder. Any other value is returned unchanged.
template <class T>
T WrapResult(T value) {
  return value;
}
Holder<Client> WrapResult(Client client) { return Holder(std::move(client)); }
Holder<Model> WrapResult(Model model) { return Holder(std::move(model)); }
Holder<Sequence> WrapResult(Sequence sequence) { return Holder(std::move(sequence)); }
Holder<BlockPool> WrapResult(BlockPool pool) { return Holder(std::move(pool)); }

// Runs `call`, which returns an absl::Status or absl::StatusOr, without the GIL. Returns the value,
// or raises the error.
template <class Call>
auto CallBlocking(Call call) {
  using Result = decltype(call());
  if constexpr (std::is_same_v<Result, absl::Status>) {
    absl::Status status;
    RunInterruptibly([&] { status = call(); });
    RaiseIfError(status);
  } else {
    // The value is wrapped at once, so that an interrupt destroys it without the GIL too.
    absl::StatusOr<decltype(WrapResult(*call()))> result;
    RunInterruptibly([&] {
      if (Result value = call(); value.ok()) {
        result.emplace(WrapResult(*std::move(value)));
      } else {
        result = value.status();
      }
    });
    return ValueOrRaise(std::move(result));
  }
}

// Adapts a method that returns a status to a Python method that calls it through CallBlocking.
template <class Result, class Class, class... Args>
auto WrapMethod(Result (Class::*method)(Args...)) {
  return [method](Holder<Class>& self, Args... args) {
    return CallBlocking([&] { return (*self.object.*method)(args...); });
  };
}
template <class Result, class Class, class... Args>
auto WrapMethod(Result (Class::*method)(Args...) const) {
  return [method](Holder<Class>& self, Args... args) {
    return CallBlocking([&] { return (*self.object.*method)(args...); });
  };
}

// Like WrapMethod, for a method that takes a Prefix. Python passes the token IDs and the salt.
template <class Result>
auto WrapPrefixMethod(Result (Model::*method)(Prefix) const) {
  return [method](const Holder<Model>& model, std::vector<uint32_t> ids, const nb::bytes& salt) {
    Prefix prefix{std::move(ids), {salt.c_str(), salt.size()}};
    return CallBlocking([&] { return (*model.object.*method)(std::move(prefix)); });
  };
}

using SequenceList = std::vector<Holder<Sequence>*>;

StepArgs MakeStepArgs(const SequenceList& sequences, const PythonStepArgs& python_args) {
  StepArgs args = python_args.ToStepArgs();
  args.sequences.reserve(sequences.size());
  for (const Holder<Sequence>* sequence : sequences)
    args.sequences.push_back(sequence == nullptr ? nullptr : sequence->object.get());
  return args;
}

std::function<void()> MakeStepOutputCopier(const PythonStepArgs& python_args) {
  return python_args.output_arrays ? MakeOutputCopier(*python_args.output_arrays) : nullptr;
}

void RunStep(const Holder<Model>& model, const SequenceList& sequences,
             const PythonStepArgs& python_args) {
  const StepArgs args = MakeStepArgs(sequences, python_args);
  const std::function<void()> copy_output = MakeStepOutputCopier(python_args);
  CallBlocking([&] {
    absl::Status status = model.object->Run(args).status();
    if (status.ok() && copy_output) copy_output();
    return status;
  });
}

// Python must not modify `python_args` until the step has finished.
std::unique_ptr<PendingStepHolder> StartStep(const Holder<Model>& model,
                                             const SequenceList& sequences,
                                             const PythonStepArgs& python_args) {
  nb::list keep_alive;
  keep_alive.append(nb::find(python_args));
  keep_alive.append(nb::find(model));
  for (const Holder<Sequence>* sequence : sequences) {
    if (sequence != nullptr) keep_alive.append(nb::find(*sequence));
  }
  return std::make_unique<PendingStepHolder>(
      model.object->Start(MakeStepArgs(sequences, python_args), MakeStepOutputCopier(python_args)),
      std::move(keep_alive));
}

void RunAttention(const Holder<Client>& client, const PythonAttentionArgs& python_args) {
  const AttentionArgs args = python_args.ToAttentionArgs();
  const std::function<void()> copy_output = MakeOutputCopier(python_args.output_arrays);
  CallBlocking([&] {
    absl::Status status = client.object->Attention(args).status();
    if (status.ok() && copy_output) copy_output();
    return status;
  });
}

template <size_t kAxisCount>
using Int32Array = nb::ndarray<const int32_t, nb::ndim<kAxisCount>, nb::c_contig, nb::device::cpu>;

// It keeps the GIL, because it does not block.
Holder<BatchPlan> PlanBatch(const Holder<BlockPool>& pool, const Int32Array<2>& block_tables,
                            const Int32Array<1>& context_lengths, const Int32Array<1>& query_counts,
                            int64_t group) {
  return Holder(ValueOrRaise(
      pool.object->PlanBatch({.block_tables = {block_tables.data(), block_tables.size()},
                              .context_lengths = {context_lengths.data(), context_lengths.size()},
                              .query_counts = {query_counts.data(), query_counts.size()},
                              .group = group})));
}

using OptionalInput = std::optional<InputArray>;

// Returns the kernel time in seconds. Passing separate arguments is faster than filling a struct.
double RunLayer(const Holder<BatchPlan>& plan, int64_t layer, const OptionalInput& q,
                const OptionalInput& k, const OptionalInput& v, const OptionalInput& q_rope,
                const OptionalInput& k_rope, const OutputArrays* output, std::vector<float> sinks) {
  const LayerArgs args{.layer = layer,
                       .q = q.transform(MakeTensorView),
                       .k = k.transform(MakeTensorView),
                       .v = v.transform(MakeTensorView),
                       .output = output != nullptr ? MakeStepOutput(*output) : StepOutput(),
                       .q_rope = q_rope.transform(MakeTensorView),
                       .k_rope = k_rope.transform(MakeTensorView),
                       .sinks = std::move(sinks)};
  const std::function<void()> copy_output = output != nullptr ? MakeOutputCopier(*output) : nullptr;
  const StepTimes times = CallBlocking([&] {
    absl::StatusOr<StepTimes> result = plan.object->RunLayer(args);
    if (result.ok() && copy_output) copy_output();
    return result;
  });
  return std::chrono::duration<double>(times.kernel).count();
}

// The fast path of RunLayer, for tensors that Python has exported without validating them. Returns
// nullopt, and does nothing, if any has an unusual type or layout.
std::optional<double> TryRunLayer(const Holder<BatchPlan>& plan, int64_t layer,
                                  const WritableArray& q, const WritableArray& k,
                                  const WritableArray& v, const WritableArray& out) {
  LayerArgs args{.layer = layer,
                 .q = TryMakeTensorView(q),
                 .k = TryMakeTensorView(k),
                 .v = TryMakeTensorView(v)};
  const std::optional<MutableTensorView> out_view = TryMakeTensorView(out);
  if (!args.q || !args.k || !args.v || !out_view) return std::nullopt;
  args.output.out = *out_view;
  const StepTimes times = CallBlocking([&] { return plan.object->RunLayer(args); });
  return std::chrono::duration<double>(times.kernel).count();
}

// Returns nullopt for "auto".
std::optional<int64_t> ParseCacheSize(const std::string& text) {
  AutoByteSize size;
  if (std::string error; !AbslParseFlag(text, &size, &error))
    RaiseError(InvalidArgumentError("cache_size is %s; %s", EscapeForMessage(text), error));
  return size.bytes;
}

// Returns a NumPy array of bytes that owns the memory from Client::Allocate.
auto AllocateBytes(const Holder<Client>& client, int64_t byte_count) {
  using Block = std::shared_ptr<std::byte>;
  auto* const block = new Block(CallBlocking([&] { return client.object->Allocate(byte_count); }));
  const nb::capsule owner(block, [](void* data) noexcept { delete static_cast<Block*>(data); });
  return nb::ndarray<nb::numpy, uint8_t>(block->get(), {static_cast<size_t>(byte_count)}, owner);
}

void DefineSequence(nb::module_& module) {
  using Self = Holder<Sequence>;
  nb::class_<Self>(module, "Sequence")
      .def_prop_ro("handle", [](const Self& self) { return self.object->handle(); })
      .def("synchronize", WrapMethod(&Sequence::Synchronize))
      .def(
          "record_rejected_step",
          [](Self& self, int64_t layer) { self.object->RecordRejectedStep(layer); }, "layer"_a)
      .def("length", WrapMethod(&Sequence::Length), "layer"_a)
      .def("min_truncate", WrapMethod(&Sequence::MinTruncate))
      .def("fork", WrapMethod(&Sequence::Fork))
      .def("truncate", WrapMethod(&Sequence::Truncate), "length"_a)
      .def("keep_path", WrapMethod(&Sequence::KeepPath), "nodes"_a)
      .def("extend_tokens", WrapMethod(&Sequence::ExtendTokens), "ids"_a)
      .def("named_tokens", WrapMethod(&Sequence::NamedTokens))
      .def("reserve", WrapMethod(&Sequence::Reserve), "tokens"_a)
      .def("release", WrapMethod(&Sequence::Release))
      .def("release_in_background", [](Self& self) { self.object->ReleaseInBackground(); })
      .def("detach", [](Self& self) { RunInterruptibly([&] { self.object->Detach(); }); });
}

void DefinePendingStep(nb::module_& module) {
  using Self = PendingStepHolder;
  nb::class_<Self>(module, "PendingStep")
      .def("done", [](Self& self) { return self.step().done(); })
      .def("cancel", [](Self& self) { self.step().Cancel(); })
      .def("join", [](Self& self) { RunInterruptibly([&] { self.step().Join(); }); })
      .def("wait", [](Self& self) { CallBlocking([&] { return self.step().Wait().status(); }); });
}

void DefineBlockPool(nb::module_& module) {
  nb::class_<Holder<BatchPlan>>(module, "BatchPlan")
      .def("run_layer", &RunLayer, "layer"_a, "q"_a.none(), "k"_a.none(), "v"_a.none(),
           "q_rope"_a.none(), "k_rope"_a.none(), "output"_a.none(), "sinks"_a)
      .def("try_run_layer", &TryRunLayer, "layer"_a, "q"_a, "k"_a, "v"_a, "out"_a);
  using Self = Holder<BlockPool>;
  nb::class_<Self>(module, "BlockPool")
      .def_prop_ro("block_count", [](const Self& self) { return self.object->block_count(); })
      .def_prop_ro("block_bytes", [](const Self& self) { return self.object->block_bytes(); })
      .def("plan_batch", &PlanBatch, "block_tables"_a, "context_lengths"_a, "query_counts"_a,
           "group"_a)
      .def("copy_slots", WrapMethod(&BlockPool::CopySlots), "source_slots"_a, "destination_slots"_a,
           "group"_a)
      .def("release", WrapMethod(&BlockPool::Release))
      .def("release_in_background", [](const Self& self) { self.object->ReleaseInBackground(); });
}

void DefineModel(nb::module_& module) {
  using Self = Holder<Model>;
  nb::class_<Self>(module, "Model")
      .def_prop_ro("spec", [](const Self& self) -> ModelSpec { return self.object->spec(); })
      .def("open_sequence", WrapPrefixMethod(&Model::OpenSequence), "ids"_a, "salt"_a)
      .def("match_prefix", WrapPrefixMethod(&Model::MatchPrefix), "ids"_a, "salt"_a)
      .def("pin_prefix", WrapPrefixMethod(&Model::PinPrefix), "ids"_a, "salt"_a)
      .def("unpin_prefix", WrapPrefixMethod(&Model::UnpinPrefix), "ids"_a, "salt"_a)
      .def("adopt", WrapMethod(&Model::Adopt), "handle"_a)
      .def(
          "copy_sequence",
          [](const Self& self, Holder<Sequence>& source) {
            return CallBlocking([&] { return self.object->CopySequence(*source.object); });
          },
          "source"_a)
      .def("free_tokens", WrapMethod(&Model::FreeTokens))
      .def("free_context_tokens", WrapMethod(&Model::FreeContextTokens))
      .def("get_max_block_count", WrapMethod(&Model::GetMaxBlockCount), "groups"_a)
      .def("reserve_block_pool", WrapMethod(&Model::ReserveBlockPool), "block_count"_a, "groups"_a)
      .def("run_step", &RunStep, "sequences"_a, "args"_a)
      .def("start_step", &StartStep, "sequences"_a, "args"_a);
}

void DefineClient(nb::module_& module) {
  using Self = Holder<Client>;
  nb::class_<Self>(module, "Client")
      .def("get_info", WrapMethod(&Client::GetInfo))
      .def("create_model", WrapMethod(&Client::CreateModel), "spec"_a)
      .def("get_model", WrapMethod(&Client::GetModel), "name"_a)
      .def("delete_model", WrapMethod(&Client::DeleteModel), "name"_a)
      .def("shares_memory",
           [](const Self& self) {
             return CallBlocking([&] { return absl::StatusOr<bool>(self.object->SharesMemory()); });
           })
      .def("allocate", &AllocateBytes, "byte_count"_a)
      .def("run_attention", &RunAttention, "args"_a)
      .def("servers", WrapMethod(&Client::Servers))
      .def(
          "servers_of",
          [](const Self& self, const Holder<Sequence>& sequence) {
            return CallBlocking([&] { return self.object->ServersOf(*sequence.object); });
          },
          "sequence"_a)
      .def("drain", WrapMethod(&Client::Drain), "address"_a, "timeout"_a)
      .def("undrain", WrapMethod(&Client::Undrain), "address"_a);
}

void DefineFunctions(nb::module_& module) {
  module.def(
      "normalize_type_name",
      [](const std::string& name) { return ValueOrRaise(ParseDataType(name)); }, "name"_a);
  module.def(
      "alibi_slopes",
      [](int64_t q_heads) {
        RaiseIfError(CheckRange("q_heads", q_heads, 1, kMaxHeads));
        return AlibiSlopes(q_heads);
      },
      "q_heads"_a);
  module.def(
      "connect",
      [](const std::string& address, const ConnectOptions& options) {
        return CallBlocking([&] { return Client::Connect(address, options); });
      },
      "address"_a, "options"_a);
  module.def(
      "connect_all",
      [](const std::vector<std::string>& addresses, const ConnectOptions& options, int64_t split) {
        return CallBlocking([&] { return Client::ConnectAll(addresses, options, split); });
      },
      "addresses"_a, "options"_a, "split"_a);
  module.def("parse_cache_size", &ParseCacheSize, "text"_a);
  module.def(
      "start_engine",
      [](const EmbeddedOptions& options) {
        return CallBlocking([&] { return StartEngine(options); });
      },
      "options"_a);
}

void DefineModule(nb::module_& module) {
  module.doc() = "Bindings of the C++ client. nanobind's stubgen generates _native.pyi from them.";
  // A program may hold objects until it exits, which nanobind would report as leaks.
  nb::set_leak_warnings(false);
  DefineStructs(module);
  DefineSequence(module);
  DefinePendingStep(module);
  DefineBlockPool(module);
  DefineModel(module);
  DefineClient(module);
  DefineFunctions(module);
}

}  // namespace
}  // namespace attnd

// NOLINTNEXTLINE(performance-unnecessary-value-param)
NB_MODULE(_native, module) { attnd::DefineModule(module); }
