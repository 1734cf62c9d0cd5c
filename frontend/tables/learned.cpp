#include "frontend/tables/learned.hpp"

#include <cmath>

#include "frontend/data/json.hpp"

namespace tenon::tables {

bool is_learned(std::string_view start) {
  return start.substr(0, 32).find(R"("tenon_learned")") != std::string_view::npos;
}

std::string to_json(const Learned& learned) {
  Json::Members arrays;
  for (const auto& [name, lesson] : learned) {
    const Json::Members of_classes = {{"names", Json::array(lesson.names)}};
    const Json::Members of_numbers = {{"columns", Json::array(lesson.columns)},
                                      {"mean", Json::array(lesson.mean)},
                                      {"std", Json::array(lesson.deviation)}};
    arrays.emplace_back(name, Json::object(lesson.names.empty() ? of_numbers : of_classes));
  }
  return to_text(Json::object({{"tenon_learned", 1}, {"arrays", Json::object(arrays)}})) + "\n";
}

Learned parse_learned(std::string_view json) {
  const Setting tree = parse_json(json);
  require(tree["tenon_learned"].text == "1", "expected \"tenon_learned\": 1");
  Learned learned;
  for (const Setting& entry : tree["arrays"].entries()) {
    Lesson& lesson = learned[entry.key];
    for (const Setting& name : entry["names"].as_list()) lesson.names.push_back(name.as_string());
    for (const Setting& column : entry["columns"].as_list()) lesson.columns.push_back(column.as_string());
    for (const Setting& mean : entry["mean"].as_list()) lesson.mean.push_back(mean.as_real());
    for (const Setting& deviation : entry["std"].as_list()) {
      if (!(lesson.deviation.emplace_back(deviation.as_real()) > 0)) deviation.refuse("expected numbers above 0");
    }
    const bool is_aligned =
        lesson.mean.size() == lesson.columns.size() && lesson.deviation.size() == lesson.columns.size();
    if (!is_aligned) entry.refuse("expected a mean and a std for each column");
  }
  return learned;
}

}  // namespace tenon::tables
