// run_model MODEL INPUTS.npz prints the model's outputs.
#include <iostream>
#include <tenon/arrays.hpp>
#include <tenon/tenon.hpp>

int main(int argc, char** argv) try {
  tenon::require(argc == 3, "usage: run_model MODEL INPUTS.npz");
  const tenon::InferenceSession session(tenon::Model::load(argv[1]));
  for (const auto& [name, output] : session.run(tenon::read_arrays(argv[2]))) {
    std::cout << name;
    for (const double value : output.to_vector<double>()) std::cout << ' ' << value;
    std::cout << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
