# Cloze. The items are toys, written by a model for this example.
task: toy_cloze
dataset_path: json
dataset_kwargs:
  data_files:
    test: examples/tasks/toy_cloze.jsonl
test_split: test
output_type: loglikelihood
doc_to_text: start
doc_to_target: " {{word}}"
metric_list:
  - metric: perplexity
  - metric: acc
