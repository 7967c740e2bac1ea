# Perplexity. The items are toys, written by a model for this example.
task: toy_perplexity
dataset_path: json
dataset_kwargs:
  data_files:
    test: examples/tasks/toy_perplexity.jsonl
test_split: test
output_type: loglikelihood_rolling
num_fewshot: 0
doc_to_text: ""
doc_to_target: text
metric_list:
  - metric: word_perplexity
  - metric: byte_perplexity
  - metric: bits_per_byte
