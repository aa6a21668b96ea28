// The calibrated transforms that a sequence applies to its keys before quantizing them.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/hash/hash.h"
#include "kernels/core/layer.h"
#include "kernels/numerics/key_transform.h"

namespace attnd {

// Holds one key transform for each layer. A page can be read only with the transforms that it was
// written with, so forks and cached prefixes keep a copy. Copies share their values.
class KeyTransforms {
 public:
  // Returns the layer's parameters, which are empty for the identity transform.
  const std::vector<float>& GetValues(int64_t layer) const {
    static const std::vector<float> kIdentity;
    return layers_ && layer < std::ssize(*layers_) && (*layers_)[layer].values
               ? *(*layers_)[layer].values
               : kIdentity;
  }

  // The view is valid until SetValues is called for `layer`.
  KeyTransform GetView(int64_t layer, const LayerSpec& spec) const {
    const std::vector<float>& values = GetValues(layer);
    return {values.empty() ? nullptr : values.data(), spec.key_format().padded_dim};
  }

  void SetValues(int64_t layer, std::vector<float> values) {
    auto layers = layers_ ? *layers_ : std::vector<Entry>();
    layers.resize(Max(std::ssize(layers), layer + 1));
    Entry& entry = layers[layer];
    hash_ ^= entry.hash;
    entry = {};
    if (!values.empty()) {
      const absl::string_view bytes(reinterpret_cast<const char*>(values.data()),
                                    values.size() * sizeof(float));
      entry.hash = absl::HashOf(layer, bytes);
      entry.values = std::make_shared<const std::vector<float>>(std::move(values));
    }
    hash_ ^= entry.hash;
    layers_ = std::make_shared<const std::vector<Entry>>(std::move(layers));
  }

  bool is_identity() const { return hash_ == 0; }
  // Compares 64-bit hashes, since the values can be megabytes and each cached page is compared.
  bool operator==(const KeyTransforms& other) const { return hash_ == other.hash_; }

 private:
  struct Entry {
    std::shared_ptr<const std::vector<float>> values;
    uint64_t hash = 0;
  };

  std::shared_ptr<const std::vector<Entry>> layers_;
  uint64_t hash_ = 0;
};

}  // namespace attnd
