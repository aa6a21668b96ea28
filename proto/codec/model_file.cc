#include "proto/codec/model_file.h"

#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/status.h"
#include "common/text_file.h"
#include "google/protobuf/struct.pb.h"
#include "google/protobuf/util/json_util.h"
#include "proto/codec/codec.h"

namespace attnd {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using google::protobuf::Struct;
using google::protobuf::Value;

absl::Status ParseJson(const std::string& text, google::protobuf::Message& result) {
  const auto parsed = google::protobuf::util::JsonStringToMessage(text, &result);
  if (parsed.ok()) return absl::OkStatus();
  // A syntax error is followed by an excerpt and a line with a caret. They are joined into one
  // line.
  std::string message(parsed.message());
  if (const size_t start = message.find('\n'); start != std::string::npos) {
    const std::string excerpt =
        absl::StrJoin(absl::StrSplit(message.substr(start, message.rfind('\n') - start),
                                     absl::ByAnyChar(" \t\n"), absl::SkipEmpty()),
                      " ");
    message = message.substr(0, start) + (excerpt.empty() ? "" : " Near: " + excerpt);
  }
  return InvalidArgumentError(
      "it is not an attnd.v1.Model in JSON: %s",
      absl::StrReplaceAll(absl::CHexEscape(message), {{"\\\"", "\""}, {"\\'", "'"}}));
}

// Replaces each data type's name with its enum number. Protobuf's parser accepts only names such as
// DATA_TYPE_BF16, but a file may also use the clients' names, such as bf16.
// NOLINTNEXTLINE(misc-no-recursion): the depth is at most that of the schema, which has no cycle.
absl::Status ReplaceTypeNames(Struct& object, const Descriptor& type) {
  std::set<const FieldDescriptor*> seen_fields;
  for (auto& [key, value] : *object.mutable_fields()) {
    const FieldDescriptor* field = type.FindFieldByName(key);
    if (field == nullptr) field = type.FindFieldByCamelcaseName(key);
    if (field == nullptr) continue;  // Protobuf's parser reports an unknown field.
    if (!seen_fields.insert(field).second)
      return InvalidArgumentError("%s is given in two spellings", field->name());
    if (field->enum_type() == v1::DataType_descriptor() && value.has_string_value()) {
      const std::string name = absl::AsciiStrToLower(value.string_value());
      if (name == "data_type_unspecified") {
        value.set_number_value(v1::DATA_TYPE_UNSPECIFIED);
        continue;
      }
      const auto data_type = ParseDataType(absl::StripPrefix(name, "data_type_"));
      if (!data_type.ok())
        return InvalidArgumentError("%s%s", key,
                                    absl::StripPrefix(data_type.status().message(), "type"));
      value.set_number_value(static_cast<int>(*data_type));
    } else if (field->message_type() != nullptr && value.has_list_value()) {
      for (int index = 0; index < value.list_value().values_size(); ++index) {
        Value& item = *value.mutable_list_value()->mutable_values(index);
        if (!item.has_struct_value()) continue;
        ATTND_RETURN_IF_ERROR(PrefixErrorPath(
            key, index, ReplaceTypeNames(*item.mutable_struct_value(), *field->message_type())));
      }
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<ModelSpec> ParseModelFile(const std::string& path) {
  ATTND_ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path));
  Struct object;
  ATTND_RETURN_IF_ERROR(ParseJson(text, object));
  ATTND_RETURN_IF_ERROR(ReplaceTypeNames(object, *v1::Model::descriptor()));
  std::string normalized_text;
  if (const auto printed = google::protobuf::util::MessageToJsonString(object, &normalized_text);
      !printed.ok())
    return InvalidArgumentError("it is not an attnd.v1.Model in JSON: %s", printed.ToString());
  v1::Model model;
  ATTND_RETURN_IF_ERROR(ParseJson(normalized_text, model));
  if (model.kv_type() == v1::DATA_TYPE_UNSPECIFIED)
    return InvalidArgumentError("kv_type is missing; expected a type such as bf16");
  return Decode(model);
}

}  // namespace

absl::StatusOr<ModelSpec> ReadModelFile(const std::string& path) {
  absl::StatusOr<ModelSpec> spec = ParseModelFile(path);
  if (!spec.ok()) return PrefixErrorWithModelFile(path, spec.status());
  return spec;
}

absl::Status PrefixErrorWithModelFile(const std::string& path, const absl::Status& status) {
  return PrefixErrorWithFile("model file", path,
                             {status.code(), absl::StripPrefix(status.message(), "models[0].")});
}

}  // namespace attnd
