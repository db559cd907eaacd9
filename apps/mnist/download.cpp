#include "apps/mnist/download.h"

#include <backtape/data/formats/gzip.h>

#include <curl/curl.h>
#include <fmt/ranges.h>
#include <openssl/sha.h>

#include <array>

namespace backtape::mnist {
namespace {

constexpr size_t kLargestDownload = size_t{100} << 20;
constexpr long kPatienceSeconds = 8;

size_t append(char* bytes, size_t /*one*/, size_t count, void* body) {
  auto& text = *static_cast<std::string*>(body);
  if (text.size() + count > kLargestDownload) return 0;
  text.append(bytes, count);
  return count;
}

std::string fetch(const std::string& url) {
  const std::unique_ptr<CURL, void (*)(CURL*)> curl(curl_easy_init(), curl_easy_cleanup);
  std::string body;
  std::array<char, CURL_ERROR_SIZE> reason{};
  curl_easy_setopt(curl.get(), CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl.get(), CURLOPT_WRITEFUNCTION, append);
  curl_easy_setopt(curl.get(), CURLOPT_WRITEDATA, &body);
  curl_easy_setopt(curl.get(), CURLOPT_ERRORBUFFER, reason.data());
  curl_easy_setopt(curl.get(), CURLOPT_FAILONERROR, 1L);
  curl_easy_setopt(curl.get(), CURLOPT_FOLLOWLOCATION, 1L);
  curl_easy_setopt(curl.get(), CURLOPT_MAXREDIRS, 5L);
  curl_easy_setopt(curl.get(), CURLOPT_CONNECTTIMEOUT, kPatienceSeconds);
  curl_easy_setopt(curl.get(), CURLOPT_LOW_SPEED_TIME, kPatienceSeconds);
  curl_easy_setopt(curl.get(), CURLOPT_LOW_SPEED_LIMIT, 1000L);
  const CURLcode code = curl_easy_perform(curl.get());
  require(code != CURLE_WRITE_ERROR, "it is larger than {} MB", kLargestDownload >> 20);
  require(code == CURLE_OK, "{}", reason.data());
  return body;
}

}  // namespace

std::string sha256(std::string_view bytes) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(), digest.data());
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

void download(const RemoteFile& file, const std::vector<std::string>& mirrors, const std::filesystem::path& folder) {
  std::vector<std::string> failures;
  for (const std::string& mirror : mirrors) {
    const std::string url = mirror + (mirror.ends_with('/') ? "" : "/") + file.name;
    std::string body;
    try {
      body = fetch(url);
      require(sha256(data::bytes_of(data::gunzip(body))) == file.sha256, "its SHA-256 is wrong");
    } catch (const Error& error) {
      failures.push_back(url + ": " + error.what());
      continue;
    }
    std::filesystem::create_directories(folder);
    return data::write_file(folder / file.name, {body});
  }
  fail("{}", fmt::format("{}", fmt::join(failures, "; ")));
}

}  // namespace backtape::mnist
