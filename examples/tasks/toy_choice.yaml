# Multiple choice. The items are toys, written by a model for this example.
task: toy_choice
dataset_path: json
dataset_kwargs:
  data_files:
    test: examples/tasks/toy_choice.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: start
doc_to_choice: endings
doc_to_target: answer
metric_list:
  - metric: acc
  - metric: acc_norm
