// KISS FFT is fast, and free of shared state, for lengths whose factors are 2, 3 and 5. Other lengths become
// convolutions of such a size, by Bluestein's identity 2 k n = k^2 + n^2 - (k - n)^2.
#include "plugins/math/fft.hpp"

#include <algorithm>
#include <functional>
#include <numbers>

namespace tenon {
namespace {

bool has_small_factors(int64_t size) {
  for (const int factor : {2, 3, 5}) {
    while (size % factor == 0) size /= factor;
  }
  return size == 1;
}

int64_t transform_size(int64_t length) {
  if (length > 1 && has_small_factors(length)) return length;
  int64_t size = 2 * length;
  while (!has_small_factors(size)) size += 2;
  return size;
}

}  // namespace

Fft::Fft(int64_t length) : length_(length), size_(transform_size(length)), transform_(size_, false) {
  if (size_ == length) return;
  chirp_.resize(length);
  std::vector<Complex> taps(size_);
  for (int64_t n = 0; n < length; ++n) {
    const double half_turns = static_cast<double>(n * n % (2 * length)) / static_cast<double>(length);
    chirp_[n] = std::polar(1.0, -std::numbers::pi * half_turns);
    taps[n] = taps[(size_ - n) % size_] = std::conj(chirp_[n]) / static_cast<double>(size_);
  }
  filter_.resize(size_);
  transform_.transform(taps.data(), filter_.data());
}

const Fft::Complex* Fft::run(Complex* data) const {
  Complex* spectrum = data + size_;
  if (chirp_.empty()) {
    transform_.transform(data, spectrum);
    return spectrum;
  }
  std::transform(chirp_.begin(), chirp_.end(), data, data, std::multiplies());
  std::fill(data + length_, data + size_, 0);
  transform_.transform(data, spectrum);
  // Conjugating before and after a transform inverts it.
  for (int64_t k = 0; k < size_; ++k) spectrum[k] = std::conj(spectrum[k] * filter_[k]);
  transform_.transform(spectrum, data);
  for (int64_t k = 0; k < length_; ++k) data[k] = std::conj(data[k]) * chirp_[k];
  return data;
}

RealFft::RealFft(int64_t length) : half_(length / 2), turns_(length / 2 + 1) {
  for (int64_t k = 0; k < std::ssize(turns_); ++k) {
    turns_[k] = std::polar(0.5, -std::numbers::pi * (0.5 + 2 * static_cast<double>(k) / static_cast<double>(length)));
  }
}

// The even samples are the real parts of a signal of half the length, and the odd ones its imaginary parts. Their
// spectra are the two symmetric parts of its own.
void RealFft::run(Fft::Complex* data, Fft::Complex* bins) const {
  const int64_t half = std::ssize(turns_) - 1;
  const Fft::Complex* both = half_.run(data);
  for (int64_t k = 0; k <= half; ++k) {
    const Fft::Complex own = both[k < half ? k : 0];
    const Fft::Complex mirrored = std::conj(both[k > 0 ? half - k : 0]);
    bins[k] = 0.5 * (own + mirrored) + turns_[k] * (own - mirrored);
  }
  bins[0].imag(0);
  bins[half].imag(0);
}

}  // namespace tenon
