#include "server/transport/grpc/reflection.h"

#include <algorithm>
#include <utility>

#include "google/protobuf/descriptor.pb.h"
#include "grpc/health/v1/health.pb.h"
#include "grpc/reflection/v1/reflection.pb.h"
#include "proto/codec/grpc_bytes.h"

namespace attnd {
namespace {

using ReflectionRequest = grpc::reflection::v1::ServerReflectionRequest;
using ReflectionResponse = grpc::reflection::v1::ServerReflectionResponse;
using ProtoFile = google::protobuf::FileDescriptor;

void SetReflectionError(grpc::StatusCode code, const char* message, ReflectionResponse& response) {
  response.mutable_error_response()->set_error_code(code);
  response.mutable_error_response()->set_error_message(message);
}

// Adds `file` and its transitive imports to `response`. A null `file` gives NOT_FOUND.
void DescribeFile(const ProtoFile* file, ReflectionResponse& response) {
  if (file == nullptr)
    return SetReflectionError(grpc::NOT_FOUND, "no file has that name or symbol", response);
  std::vector<const ProtoFile*> files = {file};
  for (size_t file_index = 0; file_index < files.size(); ++file_index) {
    const ProtoFile& current_file = *files[file_index];
    google::protobuf::FileDescriptorProto description;
    current_file.CopyTo(&description);
    response.mutable_file_descriptor_response()->add_file_descriptor_proto(
        description.SerializeAsString());
    for (int import_index = 0; import_index < current_file.dependency_count(); ++import_index) {
      const ProtoFile* imported_file = current_file.dependency(import_index);
      if (!std::ranges::contains(files, imported_file)) files.push_back(imported_file);
    }
  }
}

ReflectionResponse BuildReflectionResponse(const ReflectionRequest& request,
                                           const std::vector<std::string>& service_names) {
  const auto& pool = *google::protobuf::DescriptorPool::generated_pool();
  ReflectionResponse response;
  response.set_valid_host(request.host());
  *response.mutable_original_request() = request;
  switch (request.message_request_case()) {
    case ReflectionRequest::kListServices:
      for (const std::string& name : service_names)
        response.mutable_list_services_response()->add_service()->set_name(name);
      break;
    case ReflectionRequest::kFileByFilename:
      DescribeFile(pool.FindFileByName(request.file_by_filename()), response);
      break;
    case ReflectionRequest::kFileContainingSymbol:
      DescribeFile(pool.FindFileContainingSymbol(request.file_containing_symbol()), response);
      break;
    // The services use proto3, in which messages have no extensions.
    case ReflectionRequest::kFileContainingExtension:
      DescribeFile(nullptr, response);
      break;
    case ReflectionRequest::kAllExtensionNumbersOfType:
      if (const std::string& type = request.all_extension_numbers_of_type();
          pool.FindMessageTypeByName(type) != nullptr) {
        response.mutable_all_extension_numbers_response()->set_base_type_name(type);
      } else {
        DescribeFile(nullptr, response);
      }
      break;
    case ReflectionRequest::MESSAGE_REQUEST_NOT_SET:
      SetReflectionError(grpc::INVALID_ARGUMENT, "message_request is not set", response);
  }
  return response;
}

}  // namespace

ReflectionService::ReflectionService(std::vector<std::string> service_names)
    : service_names_(std::move(service_names)) {
  // Using a message from each file also makes the linker keep that file's descriptors.
  for (const auto* message :
       {grpc::health::v1::HealthCheckRequest::descriptor(), ReflectionRequest::descriptor()}) {
    service_names_.emplace_back(message->file()->service(0)->full_name());
  }
}

bool ReflectionService::HasMethod(absl::string_view path) {
  return path == "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo" ||
         path == "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo";
}

std::optional<grpc::ByteBuffer> ReflectionService::HandleRequest(
    grpc::ByteBuffer& request_bytes) const {
  ReflectionRequest request;
  if (!ParseFromBuffer(request_bytes, request)) return std::nullopt;
  return SerializeToBuffer(BuildReflectionResponse(request, service_names_));
}

}  // namespace attnd
