#include "tests/fuzz/mutator.h"

#include <array>
#include <cmath>
#include <limits>
#include <span>

#include "google/protobuf/reflection.h"
#include "tests/fuzz/messages.h"

namespace attnd::fuzz {
namespace {

using Field = google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::Reflection;

// Returns null if `call` is a header corruption, or if its bytes do not parse.
std::unique_ptr<Message> ParseCallRequest(const ScriptCall& call) {
  if (call.method == nullptr) return nullptr;
  std::unique_ptr<Message> request = CreateMessage(call.method->input_type());
  return request->ParseFromString(call.bytes) ? std::move(request) : nullptr;
}

void StoreRequest(Message& request, ScriptCall& call) {
  FillTensors(request);
  call.bytes = request.SerializeAsString();
}

// Replaces each int64 value in `root` with transform(value).
template <class Transform>
void TransformIntegers(Message& root, Transform transform) {
  std::vector<const Field*> fields;
  for (Message* message : CollectMessages(root)) {
    const Reflection& reflection = *message->GetReflection();
    reflection.ListFields(*message, &fields);
    for (const Field* field : fields) {
      if (field->cpp_type() != Field::CPPTYPE_INT64) continue;
      if (!field->is_repeated()) {
        reflection.SetInt64(message, field, transform(reflection.GetInt64(*message, field)));
        continue;
      }
      const auto values = reflection.GetMutableRepeatedFieldRef<int64_t>(message, field);
      for (int index = 0; index < values.size(); ++index)
        values.Set(index, transform(values.Get(index)));
    }
  }
}

}  // namespace

void Mutator::Mutate(Script& script) {
  if (script.empty() || DrawOneIn(24)) {
    const int method_index = DrawBelow(GetServiceDescriptor().method_count() + 1);
    ScriptCall call{FindMethodByIndex(method_index)};
    for (int mutation_count = DrawBelow(5); mutation_count > 0; --mutation_count) MutateCall(call);
    return InsertCall(script, call);
  }
  const auto call = script.begin() + DrawLateIndex(script.size());
  switch (DrawBelow(24)) {
    case 0:
    case 1:
      script.erase(call);
      return;
    case 2:
      return InsertCall(script, ScriptCall(*call));
    case 3:
      for (ScriptCall& affected_call :
           std::span(script).subspan(DrawOneIn(2) ? 0 : call - script.begin()))
        affected_call.is_quota_tenant = !affected_call.is_quota_tenant;
      return;
    case 4:
    case 5:
    case 6:
      return ReplaceIntegerInAllCalls(script);
    default:
      return MutateCall(*call);
  }
}

void Mutator::CrossOver(Script& script, const Script& other) {
  if (!other.empty()) InsertCall(script, other[DrawLateIndex(other.size())]);
}

void Mutator::InsertCall(Script& script, const ScriptCall& call) {
  script.insert(script.begin() + DrawLateIndex(script.size() + 1), call);
}

void Mutator::MutateCall(ScriptCall& call) {
  const std::unique_ptr<Message> request = DrawOneIn(6) ? nullptr : ParseCallRequest(call);
  if (request == nullptr) return MutateBytes(call.bytes);
  MutateField(*DrawElement(CollectMessages(*request)));
  StoreRequest(*request, call);
}

void Mutator::MutateField(Message& message) {
  const google::protobuf::Descriptor& type = *message.GetDescriptor();
  if (type.field_count() == 0) return;
  const Field* const field = type.field(DrawBelow(type.field_count()));
  const Reflection& reflection = *message.GetReflection();
  if (DrawOneIn(10)) return reflection.ClearField(&message, field);
  if (field->is_repeated() && reflection.FieldSize(message, field) > 0 && DrawOneIn(6))
    return reflection.RemoveLast(&message, field);

  // Reflection has separate accessors for each type, and for repeated fields.
  const int size = field->is_repeated() ? reflection.FieldSize(message, field) : 0;
  const auto mutate_field = [&]<class T>(T (Reflection::*get)(const Message&, const Field*) const,
                                         void (Reflection::*set)(Message*, const Field*, T) const,
                                         auto mutate) {
    if (!field->is_repeated())
      return (reflection.*set)(&message, field, mutate((reflection.*get)(message, field)));
    const auto values = reflection.GetMutableRepeatedFieldRef<T>(&message, field);
    if (size == 0 || DrawOneIn(3))
      return values.Add(mutate(size == 0 ? T{} : values.Get(size - 1)));
    const int index = DrawBelow(size);
    values.Set(index, mutate(values.Get(index)));
  };
  const auto mutate_integer = [&]<class T>(T value) {
    return static_cast<T>(MutateValue(static_cast<int64_t>(value)));
  };
  const auto mutate_value = [&](auto value) { return MutateValue(std::move(value)); };
  switch (field->cpp_type()) {
    case Field::CPPTYPE_INT64:
      return mutate_field(&Reflection::GetInt64, &Reflection::SetInt64, mutate_integer);
    case Field::CPPTYPE_UINT64:
      return mutate_field(&Reflection::GetUInt64, &Reflection::SetUInt64, mutate_integer);
    case Field::CPPTYPE_INT32:
      return mutate_field(&Reflection::GetInt32, &Reflection::SetInt32, mutate_integer);
    case Field::CPPTYPE_UINT32:
      return mutate_field(&Reflection::GetUInt32, &Reflection::SetUInt32, mutate_integer);
    case Field::CPPTYPE_FLOAT:
      return mutate_field(&Reflection::GetFloat, &Reflection::SetFloat, mutate_value);
    case Field::CPPTYPE_DOUBLE:
      return mutate_field(&Reflection::GetDouble, &Reflection::SetDouble,
                          [&](double value) { return MutateValue(static_cast<float>(value)); });
    case Field::CPPTYPE_BOOL:
      return mutate_field(&Reflection::GetBool, &Reflection::SetBool,
                          [](bool value) { return !value; });
    case Field::CPPTYPE_ENUM:
      return mutate_field(&Reflection::GetEnumValue, &Reflection::SetEnumValue,
                          [&](int) { return DrawBelow(field->enum_type()->value_count() + 1); });
    case Field::CPPTYPE_STRING:
      return mutate_field(&Reflection::GetString, &Reflection::SetString, mutate_value);
    case Field::CPPTYPE_MESSAGE:
      if (!field->is_repeated()) {
        reflection.MutableMessage(&message, field);
      } else if (Message* added = reflection.AddMessage(&message, field); size > 0) {
        added->CopyFrom(reflection.GetRepeatedMessage(message, field, DrawBelow(size)));
      }
  }
}

void Mutator::ReplaceIntegerInAllCalls(Script& script) {
  std::vector<std::unique_ptr<Message>> requests;
  std::vector<int64_t> integers = {1};
  for (const ScriptCall& call : script) {
    if (requests.emplace_back(ParseCallRequest(call)) != nullptr)
      TransformIntegers(*requests.back(),
                        [&](int64_t value) { return integers.emplace_back(value); });
  }
  const int64_t old_value = DrawElement(integers);
  const int64_t new_value = MutateValue(old_value);
  for (size_t index = 0; index < script.size(); ++index) {
    if (requests[index] == nullptr) continue;
    TransformIntegers(*requests[index],
                      [&](int64_t value) { return value == old_value ? new_value : value; });
    StoreRequest(*requests[index], script[index]);
  }
}

void Mutator::MutateBytes(std::string& bytes) {
  const size_t size = bytes.size();
  bytes.resize(size + 32);
  bytes.resize(mutate_bytes_(reinterpret_cast<uint8_t*>(bytes.data()), size, bytes.size()));
}

int64_t Mutator::MutateValue(int64_t value) {
  auto bits = static_cast<uint64_t>(value);  // Unsigned arithmetic wraps on overflow.
  switch (DrawBelow(6)) {
    case 0:
      return DrawBelow(5);
    case 1:
      return DrawBelow(70) - 2;
    case 2:
      return static_cast<int64_t>(bits + DrawBelow(9) - 4);
    case 3:
      return static_cast<int64_t>((uint64_t{1} << DrawBelow(64)) - DrawBelow(2));
    case 4:
      return DrawElement(
          std::array<int64_t, 5>{INT64_MIN, INT64_MAX, INT32_MAX, INT32_MAX + 1LL, -1});
    default:
      // libFuzzer's mutator can insert the constants that it has seen in the server's comparisons.
      mutate_bytes_(reinterpret_cast<uint8_t*>(&bits), sizeof bits, sizeof bits);
      return static_cast<int64_t>(bits);
  }
}

float Mutator::MutateValue(float value) {
  using Limits = std::numeric_limits<float>;
  return DrawElement(std::array{0.0F, -value, std::ldexp(1.0F, DrawBelow(256) - 128),
                                Limits::denorm_min(), Limits::max(), Limits::infinity(),
                                Limits::quiet_NaN()});
}

std::string Mutator::MutateValue(std::string value) {
  // Tensor data is the only kind of string that is longer than a handle. It must keep its length.
  if (value.size() > GetSequenceHandle(1).size()) {
    const size_t size = value.size();
    MutateBytes(value);
    value.resize(size);
  } else if (DrawOneIn(3)) {
    MutateBytes(value);
  } else {
    value = DrawOneIn(4) ? "m" : GetSequenceHandle(1 + DrawBelow(4));
  }
  return value;
}

}  // namespace attnd::fuzz
