// Prefills three tokens and decodes a fourth. Usage: attnd_example [ADDRESS]
#include <iostream>
#include <string>

#include "attnd/client.h"

namespace {

absl::Status RunExample(const char* address) {
  const absl::StatusOr<attnd::Client> client = attnd::Client::Connect(address);
  if (!client.ok()) return client.status();
  const absl::StatusOr<attnd::Model> model = client->CreateModel(
      {.name = "example", .layers = {{.q_heads = 1, .kv_heads = 1, .qk_dim = 1}}});
  if (!model.ok()) return model.status();
  absl::StatusOr<attnd::Sequence> sequence = model->OpenSequence();
  if (!sequence.ok()) return sequence.status();

  // Tensors are [tokens, heads, dim]. Q and K are zero, so all scores are equal and each token's
  // output is the mean of V up to its position.
  const float zeros[4] = {};
  const float values[4] = {1, 2, 3, 4};
  float means[4] = {};
  const auto qk = attnd::TensorView::Dense(zeros, attnd::DataType::kF32, {4, 1, 1});
  const auto v = attnd::TensorView::Dense(values, attnd::DataType::kF32, {4, 1, 1});
  const auto out = attnd::MutableTensorView::Dense(means, attnd::DataType::kF32, {4, 1, 1});

  auto step = model->Prefill(0, *sequence, qk.Tokens(0, 3), qk.Tokens(0, 3), v.Tokens(0, 3),
                             {out.Tokens(0, 3)});
  if (!step.ok()) return step.status();
  step = model->Decode(0, {&*sequence}, qk.Tokens(3, 1), qk.Tokens(3, 1), v.Tokens(3, 1),
                       {out.Tokens(3, 1)});
  if (!step.ok()) return step.status();
  for (const float mean : means) std::cout << mean << '\n';
  return absl::OkStatus();
}

}  // namespace

int main(int argc, char** argv) {
  const std::string argument = argc > 1 ? argv[1] : "127.0.0.1:7411";
  if (argument == "--help" || argument == "-h") {
    std::cout << "usage: " << argv[0] << " [HOST:PORT]\n";
    return 0;
  }
  const absl::Status status = RunExample(argument.c_str());
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
