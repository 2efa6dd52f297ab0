# LISA-Grounding as VLM-R1 packs it. Under lmms-eval's own command, the file and its images are in the working directory.
task: lisa_grounding
dataset_path: json
dataset_kwargs:
  data_files:
    test: lisa_test.json
test_split: test
output_type: generate_until
process_docs: !function pixelvl.evaluation.harness.lisa.locate_images
doc_to_visual: !function pixelvl.evaluation.harness.lisa.load_images
doc_to_text: !function pixelvl.evaluation.harness.lisa.format_question
doc_to_target: solution
process_results: !function pixelvl.evaluation.harness.lisa.score_answer
generation_kwargs:
  max_new_tokens: 64
metric_list:
  - metric: lisa_ACC@0.5
    aggregation: mean
    higher_is_better: true
