// The fast Fourier transform, of any length.
#pragma once

#include <complex>
#include <cstdint>
#include <kissfft/kissfft.hh>
#include <vector>

namespace tenon {

/// Any number of threads may run one at once.
class Fft {
 public:
  using Complex = std::complex<double>;

  explicit Fft(int64_t length);

  /// The elements that run() needs at `data`.
  int64_t work_size() const { return 2 * size_; }

  /// Gives y[k] = the sum over n of x[n] exp(-2 pi i k n / length), where x is at the start of `data`, and y somewhere
  /// in it.
  const Complex* run(Complex* data) const;

 private:
  int64_t length_;
  int64_t size_;  // of the library's transform
  kissfft<double> transform_;
  std::vector<Complex> chirp_;  // empty if that has the length itself
  std::vector<Complex> filter_;
};

/// The first length / 2 + 1 results for a real signal of even length, in half the time.
class RealFft {
 public:
  explicit RealFft(int64_t length);

  int64_t work_size() const { return half_.work_size(); }

  /// The signal is at the start of `data`, two samples to an element.
  void run(Fft::Complex* data, Fft::Complex* bins) const;

 private:
  Fft half_;
  std::vector<Fft::Complex> turns_;  // -i exp(-2 pi i k / length) / 2
};

}  // namespace tenon
