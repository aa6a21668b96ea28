// Configures and runs the gRPC server of one listen address.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/net/credentials.h"
#include "grpcpp/generic/async_generic_service.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "server/transport/acceptor.h"
#include "server/transport/grpc/call_server.h"
#include "server/transport/listen_socket.h"

namespace attnd {

// Serves health checks, reflection and optionally attnd's methods. It accepts no connections
// itself: an Acceptor passes them in. Until Start succeeds, the other methods do nothing.
class GrpcListener {
 public:
  ~GrpcListener();

  // Call it at most once. `service` is null on the health port; otherwise it must outlive this
  // object. `buffer_bytes` bounds gRPC's receive buffers.
  absl::Status Start(const std::string& address, const TlsFiles& tls_paths, GrpcService* service,
                     int64_t buffer_bytes);

  // Appends one port for each listening socket. Their Acceptor must be destroyed before this
  // object.
  void AppendPorts(bool can_use_reserved_descriptors, std::vector<Acceptor::Port>& ports) const;

  // Sets the health status. It has no effect after ReportStopping.
  void SetServing(bool is_serving);
  // Sets the health status to NOT_SERVING permanently.
  void ReportStopping();

  // The address with the port that was bound.
  const std::string& address() const { return address_; }

 private:
  std::unique_ptr<ListenSocket> socket_;
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> connection_handler_;
  grpc::AsyncGenericService generic_service_;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::unique_ptr<grpc::Server> server_;
  std::optional<CallServer> call_server_;
  std::string address_;
};

}  // namespace attnd
