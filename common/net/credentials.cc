#include "common/net/credentials.h"

#include <openssl/err.h>
#include <openssl/pem.h>

#include <algorithm>
#include <memory>

#include "absl/strings/ascii.h"
#include "common/status.h"
#include "common/text_file.h"

namespace attnd {
namespace {

// Reads a PEM file into `contents`, and returns the first object that `parse` finds in it.
// `file_kind` names the file in errors.
template <class T>
absl::StatusOr<std::shared_ptr<T>> ReadPemFile(const char* file_kind, const std::string& path,
                                               std::string& contents,
                                               T* (*parse)(BIO*, T**, pem_password_cb*, void*),
                                               void (*deleter)(T*)) {
  absl::StatusOr<std::string> text = ReadTextFile(path);
  if (!text.ok()) return PrefixErrorWithFile(file_kind, path, text.status());
  contents = *std::move(text);
  const std::shared_ptr<BIO> source(
      BIO_new_mem_buf(contents.data(), static_cast<int>(contents.size())), BIO_free);
  // OpenSSL's default callback would prompt for a password on the terminal.
  const auto reject_password = [](char*, int, int, void*) { return -1; };
  std::shared_ptr<T> object(parse(source.get(), nullptr, reject_password, nullptr), deleter);
  if (object != nullptr) return object;
  ERR_clear_error();
  return PrefixErrorWithFile(file_kind, path,
                             InvalidArgumentError("found no unencrypted PEM %s", file_kind));
}

}  // namespace

absl::Status ValidateAuthToken(absl::string_view token) {
  ATTND_RETURN_IF_ERROR(CheckRange("the auth token's length", std::ssize(token), 16, 1024));
  if (std::ranges::all_of(token, absl::ascii_isgraph)) return absl::OkStatus();
  return InvalidArgumentError(
      "the auth token contains a space or a character that is not printable ASCII");
}

absl::StatusOr<TlsFiles> ReadTlsFiles(const TlsFiles& paths) {
  if (paths.cert.empty() != paths.key.empty()) {
    return InvalidArgumentError("TLS has a %s; expected both", paths.key.empty()
                                                                   ? "certificate but no key"
                                                                   : "key but no certificate");
  }
  TlsFiles contents;
  if (!paths.ca.empty()) {
    ATTND_RETURN_IF_ERROR(
        ReadPemFile("CA certificate", paths.ca, contents.ca, PEM_read_bio_X509, X509_free)
            .status());
  }
  if (paths.cert.empty()) return contents;
  ATTND_ASSIGN_OR_RETURN(const auto cert, ReadPemFile("certificate", paths.cert, contents.cert,
                                                      PEM_read_bio_X509, X509_free));
  ATTND_ASSIGN_OR_RETURN(const auto key, ReadPemFile("private key", paths.key, contents.key,
                                                     PEM_read_bio_PrivateKey, EVP_PKEY_free));
  if (X509_check_private_key(cert.get(), key.get()) == 1) return contents;
  ERR_clear_error();
  return PrefixErrorWithFile("private key", paths.key,
                             InvalidArgumentError("the key does not match the certificate"));
}

}  // namespace attnd
