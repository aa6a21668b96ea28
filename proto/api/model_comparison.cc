#include "proto/api/model_comparison.h"

#include <ranges>

#include "common/status.h"

namespace attnd {

absl::StatusOr<std::optional<std::string>> FindModelDifference(const ModelSpec& left,
                                                               const ModelSpec& right,
                                                               ModelComparison comparison) {
  const bool compares_all = comparison == ModelComparison::kAllFields;
  if (compares_all && left.kv_type != right.kv_type) return "kv_type";
  if (left.fingerprint != right.fingerprint) return "fingerprint";
  if (compares_all && left.rewind != right.rewind) return "rewind";
  if (left.layers.size() != right.layers.size()) return "number of layers";
  for (const auto& [index, left_layer] : std::views::enumerate(left.layers)) {
    const Layer& right_layer = right.layers[index];
    // Resolving fills in the defaults, so an omitted value equals the same value when it is given.
    ATTND_ASSIGN_OR_RETURN(const LayerSpec left_spec, LayerSpec::Resolve(left_layer, left.kv_type));
    ATTND_ASSIGN_OR_RETURN(const LayerSpec right_spec,
                           LayerSpec::Resolve(right_layer, right.kv_type));
    if (left_spec.k_type != right_spec.k_type || left_spec.v_type != right_spec.v_type)
      return absl::StrCat("layers[", index, "]'s cache types");
    if (left_spec != right_spec || left_layer.kv_from_layer != right_layer.kv_from_layer ||
        (compares_all && left_layer.sinks_per_step != right_layer.sinks_per_step)) {
      return absl::StrCat("layers[", index, "]");
    }
  }
  return std::nullopt;
}

}  // namespace attnd
