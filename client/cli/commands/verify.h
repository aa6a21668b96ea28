// `attnctl verify`: compares a server's attention outputs with the f64 reference.
#pragma once

#include <functional>
#include <string>

#include "attnd/client.h"

namespace attnd {

// The result for one cache type and one kind of layer.
struct VerifyResult {
  std::string name;
  double error = 0;  // The relative error against the reference.
  double error_bound = 0;

  bool has_passed() const { return error <= error_bound; }
};

// Runs prefills, a fork, a truncation and batched decodes for every cache type and four kinds of
// layer: full, sliding-window, score variants and latent (MLA). Calls `on_result` after each case.
// An error above its bound does not fail the call. Deletes the models that it creates.
absl::Status VerifyServer(const Client& client,
                          const std::function<void(const VerifyResult&)>& on_result);

}  // namespace attnd
