#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

#include <tutti/bootstrap/sha256.hpp>
#include <tutti/core/serialization.hpp>
#include <tutti/os/random.hpp>

// A key is a secret that ranks share and never send. They prove that they have it with HMAC-SHA-256 (RFC
// 2104), and they seal what others may read or replace on its way.
//
// A sealed message is a random nonce, the ciphertext and a tag. Its context says what it is for, and is not
// sent. The message's own key is the MAC of the nonce and the context. Under that key, the MACs of a counter
// are the key stream, and the MAC of the ciphertext is the tag.
namespace tutti::detail {

inline constexpr std::size_t nonce_bytes = 16;

/// Compares every byte, so that the time taken does not tell how much of a MAC was right.
inline bool equal_in_constant_time(std::string_view left, std::string_view right) {
  if (left.size() != right.size()) return false;
  int difference = 0;
  for (std::size_t i = 0; i < left.size(); ++i) difference |= left[i] ^ right[i];
  return difference == 0;
}

[[gnu::cold]] inline std::string to_hex(std::string_view bytes) {
  constexpr const char* digits = "0123456789abcdef";
  std::string hex(2 * bytes.size(), '0');
  for (std::size_t i = 0; i < hex.size(); ++i) hex[i] = digits[(bytes[i / 2] >> (i % 2 == 0 ? 4 : 0)) & 15];
  return hex;
}

class Key {
 public:
  static constexpr std::size_t mac_bytes = Sha256::digest_bytes;

  [[gnu::cold]] explicit Key(std::string_view secret) {
    char block[Sha256::block_bytes]{};
    if (secret.size() > sizeof block) {
      Sha256{}.add(secret).finish().copy(block, sizeof block);
    } else {
      secret.copy(block, sizeof block);
    }
    for (char& byte : block) byte ^= 0x36;
    inner_.add({block, sizeof block});
    for (char& byte : block) byte ^= 0x36 ^ 0x5C;
    outer_.add({block, sizeof block});
  }

  /// The HMAC-SHA-256 of the parts, joined. The first names the purpose, so that no MAC serves two.
  [[nodiscard, gnu::cold]] std::string mac(std::initializer_list<std::string_view> parts) const {
    Sha256 inner = inner_;
    for (const std::string_view part : parts) inner.add(part);
    return Sha256{outer_}.add(inner.finish()).finish();
  }

  [[nodiscard, gnu::cold]] std::string seal(std::string_view context, std::string_view message) const {
    const std::string nonce = random_bytes(nonce_bytes);
    const Key own{mac({"seal", nonce, context})};
    const std::string ciphertext = own.apply_key_stream(message);
    return text({nonce, ciphertext, own.mac({"tag", ciphertext})});
  }

  /// Nothing, unless it was sealed with this key and context and is unchanged.
  [[nodiscard, gnu::cold]] std::optional<std::string> unseal(std::string_view context,
                                                             std::string_view sealed) const {
    if (sealed.size() < nonce_bytes + mac_bytes) return std::nullopt;
    const Key own{mac({"seal", sealed.substr(0, nonce_bytes), context})};
    const std::string_view ciphertext = sealed.substr(nonce_bytes, sealed.size() - nonce_bytes - mac_bytes);
    if (!equal_in_constant_time(sealed.substr(sealed.size() - mac_bytes), own.mac({"tag", ciphertext})))
      return std::nullopt;
    return own.apply_key_stream(ciphertext);
  }

 private:
  [[nodiscard, gnu::cold]] std::string apply_key_stream(std::string_view bytes) const {
    std::string result{bytes};
    for (std::uint64_t start = 0; start < result.size(); start += mac_bytes) {
      const std::string stream = mac({"stream", bytes_of(start)});
      for (std::size_t i = 0; i < mac_bytes && start + i < result.size(); ++i)
        result[start + i] = static_cast<char>(result[start + i] ^ stream[i]);
    }
    return result;
  }

  Sha256 inner_;
  Sha256 outer_;
};

}  // namespace tutti::detail
