#include "tests/fuzz/messages.h"

#include "proto/codec/codec.h"

namespace attnd::fuzz {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

constexpr int64_t kMaxFilledBytes = 8 << 10;

}  // namespace

std::vector<Message*> CollectMessages(Message& root) {
  std::vector<Message*> messages = {&root};
  std::vector<const FieldDescriptor*> fields;
  for (size_t message_index = 0; message_index < messages.size(); ++message_index) {
    Message* const message = messages[message_index];
    const auto& reflection = *message->GetReflection();
    reflection.ListFields(*message, &fields);
    for (const FieldDescriptor* field : fields) {
      if (field->message_type() == nullptr) continue;
      if (!field->is_repeated()) {
        messages.push_back(reflection.MutableMessage(message, field));
        continue;
      }
      for (int index = 0; index < reflection.FieldSize(*message, field); ++index)
        messages.push_back(reflection.MutableRepeatedMessage(message, field, index));
    }
  }
  return messages;
}

std::vector<v1::Tensor*> CollectTensors(Message& root) {
  std::vector<v1::Tensor*> tensors;
  for (Message* message : CollectMessages(root)) {
    if (auto* tensor = dynamic_cast<v1::Tensor*>(message)) tensors.push_back(tensor);
  }
  return tensors;
}

std::string GenerateFiniteFloatBytes(size_t byte_count) {
  std::string values("\x11\x3f\x80\xbe\x47\x3e\xc2\x3f\x00\xbf\x9d\x3e\x65\x3f", 14);
  while (values.size() < byte_count) values += values;
  values.resize(byte_count);
  return values;
}

void FillTensors(Message& root) {
  for (v1::Tensor* tensor : CollectTensors(root)) {
    const absl::StatusOr<DataType> type = Decode(tensor->type(), "type");
    if (!type.ok() || IsQuantized(*type) || tensor->has_place()) continue;
    auto byte_count = static_cast<double>(GetElementSize(*type));
    for (const int64_t size : tensor->shape()) byte_count *= static_cast<double>(size);
    if (byte_count >= 0 && byte_count <= kMaxFilledBytes &&
        static_cast<size_t>(byte_count) != tensor->data().size())
      tensor->set_data(GenerateFiniteFloatBytes(static_cast<size_t>(byte_count)));
  }
}

}  // namespace attnd::fuzz
