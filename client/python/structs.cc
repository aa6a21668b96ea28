#include "client/python/structs.h"

#include <nanobind/stl/chrono.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <chrono>

#include "attnd/embedded.h"

namespace attnd {
namespace {

namespace nb = nanobind;

void DefineConnectionStructs(nb::module_& module) {
  nb::class_<TlsFiles>(module, "TlsFiles")
      .def(nb::init<>())
      .def_rw("ca", &TlsFiles::ca)
      .def_rw("cert", &TlsFiles::cert)
      .def_rw("key", &TlsFiles::key);
  nb::class_<ConnectOptions>(module, "ConnectOptions")
      .def(nb::init<>())
      .def_rw("timeout", &ConnectOptions::timeout)
      .def_rw("token", &ConnectOptions::token)
      .def_rw("tls", &ConnectOptions::tls)
      .def_rw("shared_memory", &ConnectOptions::shared_memory);
  nb::class_<EmbeddedOptions>(module, "EmbeddedOptions")
      .def(nb::init<>())
      .def_rw("cache_bytes", &EmbeddedOptions::cache_bytes)
      .def_rw("backend", &EmbeddedOptions::backend)
      .def_rw("threads", &EmbeddedOptions::threads)
      .def_rw("device", &EmbeddedOptions::device)
      .def_rw("page_tokens", &EmbeddedOptions::page_tokens)
      .def_rw("batch_invariant", &EmbeddedOptions::batch_invariant);
  // Python copies these fields by name to the attnd.ServerInfo dataclass.
  nb::class_<ServerInfo>(module, "ServerInfo")
      .def_ro("version", &ServerInfo::version)
      .def_ro("backend", &ServerInfo::backend)
      .def_ro("device", &ServerInfo::device)
      .def_ro("kernels", &ServerInfo::kernels)
      .def_ro("threads", &ServerInfo::threads)
      .def_ro("page_tokens", &ServerInfo::page_tokens)
      .def_prop_ro(
          "lease",
          [](const ServerInfo& info) { return std::chrono::duration<double>(info.lease).count(); })
      .def_ro("cache_bytes", &ServerInfo::cache_bytes)
      .def_ro("free_bytes", &ServerInfo::free_bytes)
      .def_ro("used_pages", &ServerInfo::used_pages)
      .def_ro("free_pages", &ServerInfo::free_pages)
      .def_ro("models", &ServerInfo::models)
      .def_ro("sequences", &ServerInfo::sequences);
}

void DefineModelStructs(nb::module_& module) {
  // Python copies these fields by name to and from the attnd.Layer dataclass.
  nb::class_<Layer>(module, "Layer")
      .def(nb::init<>())
      .def_rw("q_heads", &Layer::q_heads)
      .def_rw("kv_heads", &Layer::kv_heads)
      .def_rw("qk_dim", &Layer::qk_dim)
      .def_rw("v_dim", &Layer::v_dim)
      .def_rw("scale", &Layer::scale)
      .def_rw("window", &Layer::window)
      .def_rw("chunk", &Layer::chunk)
      .def_rw("softcap", &Layer::softcap)
      .def_rw("alibi_slopes", &Layer::alibi_slopes)
      .def_rw("sinks", &Layer::sinks)
      .def_rw("v_from_k", &Layer::v_from_k)
      .def_rw("kv_from_layer", &Layer::kv_from_layer)
      .def_rw("k_type", &Layer::k_type)
      .def_rw("v_type", &Layer::v_type)
      .def_rw("sinks_per_step", &Layer::sinks_per_step);
  nb::class_<ModelSpec>(module, "ModelSpec")
      .def(nb::init<>())
      .def_rw("name", &ModelSpec::name)
      .def_rw("layers", &ModelSpec::layers)
      .def_rw("kv_type", &ModelSpec::kv_type)
      .def_rw("fingerprint", &ModelSpec::fingerprint)
      .def_rw("rewind", &ModelSpec::rewind);
  nb::class_<BlockGroup>(module, "BlockGroup")
      .def(nb::init<std::vector<int64_t>, int64_t>(), nb::arg("layers"), nb::arg("block_tokens"))
      .def_ro("layers", &BlockGroup::layers)
      .def_ro("block_tokens", &BlockGroup::block_tokens);
}

void DefineAttentionStructs(nb::module_& module) {
  nb::enum_<Phase>(module, "Phase")
      .value("PREFILL", Phase::kPrefill)
      .value("DECODE", Phase::kDecode);
  nb::class_<Range>(module, "Range")
      .def(nb::init<int64_t, int64_t>(), nb::arg("begin"), nb::arg("end"));
  nb::class_<TokenLayout>(module, "TokenLayout")
      .def(nb::init<>())
      .def_rw("parents", &TokenLayout::parents)
      .def_rw("spans", &TokenLayout::spans)
      .def_rw("query_positions", &TokenLayout::query_positions)
      .def_rw("key_offset", &TokenLayout::key_offset);
  nb::class_<OutputArrays>(module, "OutputArrays")
      .def(nb::init<>())
      .def_rw("out", &OutputArrays::out)
      .def_rw("lse", &OutputArrays::lse)
      .def_rw("destination", &OutputArrays::destination)
      .def_rw("is_destination_negated", &OutputArrays::is_destination_negated);
  nb::class_<PythonStepArgs>(module, "StepArgs")
      .def(nb::init<>())
      .def_rw("phase", &StepArgs::phase)
      .def_rw("layer", &StepArgs::layer)
      .def_rw("counts", &StepArgs::counts)
      .def_rw("q", &PythonStepArgs::q_array)
      .def_rw("k", &PythonStepArgs::k_array)
      .def_rw("v", &PythonStepArgs::v_array)
      .def_rw("q_rope", &PythonStepArgs::q_rope_array)
      .def_rw("k_rope", &PythonStepArgs::k_rope_array)
      .def_rw("output", &PythonStepArgs::output_arrays)
      .def_rw("layouts", &StepArgs::layouts)
      .def_rw("sinks", &StepArgs::sinks)
      .def_rw("omit_sink", &StepArgs::omit_sink)
      .def_rw("at_end", &StepArgs::at_end);
  nb::class_<PythonAttentionArgs>(module, "AttentionArgs")
      .def(nb::init<>())
      .def_rw("q", &PythonAttentionArgs::q_array)
      .def_rw("k", &PythonAttentionArgs::k_array)
      .def_rw("v", &PythonAttentionArgs::v_array)
      .def_rw("mask", &PythonAttentionArgs::mask_array)
      .def_rw("output", &PythonAttentionArgs::output_arrays)
      .def_rw("causal", &AttentionArgs::causal)
      .def_rw("window_left", &AttentionArgs::window_left)
      .def_rw("window_right", &AttentionArgs::window_right)
      .def_rw("q_lengths", &AttentionArgs::q_lengths)
      .def_rw("kv_lengths", &AttentionArgs::kv_lengths)
      .def_rw("scale", &AttentionArgs::scale)
      .def_rw("softcap", &AttentionArgs::softcap)
      .def_rw("alibi_slopes", &AttentionArgs::alibi_slopes)
      .def_rw("sinks", &AttentionArgs::sinks);
}

}  // namespace

StepArgs PythonStepArgs::ToStepArgs() const {
  StepArgs args = static_cast<const StepArgs&>(*this);
  args.q = q_array.transform(MakeTensorView);
  args.k = k_array.transform(MakeTensorView);
  args.v = v_array.transform(MakeTensorView);
  args.q_rope = q_rope_array.transform(MakeTensorView);
  args.k_rope = k_rope_array.transform(MakeTensorView);
  if (output_arrays) args.output = MakeStepOutput(*output_arrays);
  return args;
}

AttentionArgs PythonAttentionArgs::ToAttentionArgs() const {
  AttentionArgs args = static_cast<const AttentionArgs&>(*this);
  args.q = MakeBatchedTensorView(q_array);
  args.k = MakeBatchedTensorView(k_array);
  args.v = MakeBatchedTensorView(v_array);
  args.mask = mask_array.transform(MakeBatchedTensorView);
  args.output = MakeStepOutput(output_arrays);
  return args;
}

void DefineStructs(nb::module_& module) {
  DefineConnectionStructs(module);
  DefineModelStructs(module);
  DefineAttentionStructs(module);
}

}  // namespace attnd
