#include "tenon/replicas.hpp"

#include "core/packs/registry.hpp"
#include "tenon/support/threads.hpp"

namespace tenon {
namespace {

/// Goes ahead of each tensor's name and data.
struct Header {
  size_t name_length;
  DType dtype;
  Shape shape;
};

void check(const char* error) {
  if (error != nullptr) fail(error);
}

const TenonCommunicator* find_communicator(const SessionOptions& options) {
  return static_cast<const TenonCommunicator*>(
      Registry::discover(options.plugins, options.packs)->service(TENON_COMMUNICATOR));
}

void transmit(decltype(TenonCommunicator::send) send, int to, const Tensors& tensors) {
  const size_t count = tensors.size();
  check(send(to, &count, sizeof count));
  for (const auto& [name, tensor] : tensors) {
    const Header header{name.size(), tensor.dtype(), tensor.shape()};
    check(send(to, &header, sizeof header));
    check(send(to, name.data(), name.size()));
    check(send(to, tensor.raw(), tensor.bytes()));
  }
}

/// Points into `texts`.
Tensors as_tensors(const Replicas::Texts& texts) {
  Tensors tensors;
  for (const auto& [key, value] : texts) tensors[key] = Tensor::wrap(DType::uint8, {std::ssize(value)}, value.data());
  return tensors;
}

Replicas::Texts as_texts(const Tensors& tensors) {
  Replicas::Texts texts;
  for (const auto& [key, bytes] : tensors) texts[key].assign(reinterpret_cast<const char*>(bytes.raw()), bytes.bytes());
  return texts;
}

}  // namespace

Replicas Replicas::join(const SessionOptions& options) {
  Replicas joined;
  joined.communicator_ = find_communicator(options);
  if (joined.communicator_ != nullptr) {
    check(joined.communicator_->join(&joined.rank_, &joined.count_, &joined.neighbours_));
  }
  return joined;
}

int Replicas::launch(const SessionOptions& options, int count, const std::vector<std::string>& command) {
  const TenonCommunicator* communicator = find_communicator(options);
  require(communicator != nullptr, "replicas is ", count, ", but no pack offers a communicator, as collectives does");
  std::vector<const char*> words;
  for (const std::string& word : command) words.push_back(word.c_str());
  words.push_back(nullptr);
  int32_t status = 0;
  check(communicator->launch(count, words.data(), &status));
  return status;
}

int Replicas::threads(const SessionOptions& options) const {
  return std::max(1, threads_for(options.threads) / (options.threads == 0 ? neighbours_ : 1));
}

std::vector<double> Replicas::sum(const char* purpose, std::vector<double> numbers) const {
  if (count_ > 1) check(communicator_->sum(purpose, numbers.data(), std::ssize(numbers)));
  return numbers;
}

Tensors Replicas::broadcast(const Tensors& tensors) const {
  if (!leads()) return receive(0);
  for (int other = 1; other < count_; ++other) send(other, tensors);
  return tensors;
}

Replicas::Texts Replicas::broadcast(const Texts& texts) const { return as_texts(broadcast(as_tensors(texts))); }

void Replicas::agree(const Texts& facts) const {
  Texts verdict;
  if (!leads()) send(0, as_tensors(facts));
  for (int other = 1; leads() && other < count_; ++other) {
    Texts theirs = as_texts(receive(other));
    for (const auto& [key, value] : facts) {
      if (theirs[key] == value) continue;
      verdict.emplace("difference",
                      text(key, " is ", value, " on replica 0, but ", theirs[key], " on replica ", other));
    }
  }
  verdict = broadcast(verdict);
  if (!verdict.empty()) fail("the replicas differ: ", verdict.begin()->second);
}

std::optional<Replicas::Failure> Replicas::regroup(const std::string& message) const {
  if (count_ == 1) return Failure{0, message};
  if (!TENON_HAS(TenonCommunicator, communicator_, regroup) || communicator_->regroup == nullptr) return std::nullopt;
  int32_t first_rank = 0;
  const char* first_message = nullptr;
  check(communicator_->regroup(message.c_str(), &first_rank, &first_message));
  return Failure{first_rank, first_message};
}

void Replicas::send(int to, const Tensors& tensors) const { transmit(communicator_->send, to, tensors); }
void Replicas::post(int to, const Tensors& tensors) const { transmit(communicator_->post, to, tensors); }

Tensors Replicas::receive(int from) const {
  size_t count = 0;
  check(communicator_->receive(from, &count, sizeof count));
  Tensors tensors;
  for (size_t i = 0; i < count; ++i) {
    Header header{};
    check(communicator_->receive(from, &header, sizeof header));
    std::string name(header.name_length, '\0');
    check(communicator_->receive(from, name.data(), name.size()));
    const Tensor& tensor = tensors[name] = Tensor(header.dtype, header.shape);
    check(communicator_->receive(from, tensor.raw(), tensor.bytes()));
  }
  return tensors;
}

}  // namespace tenon
