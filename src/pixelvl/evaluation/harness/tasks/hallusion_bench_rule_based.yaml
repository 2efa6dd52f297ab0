# HallusionBench by the harness's own rule: an answer that contains "yes" is a yes, and any other a no.
# Published scores come from a GPT judge, so these are not comparable with them.
task: hallusion_bench_rule_based
dataset_path: lmms-lab-encoder/HallusionBench
test_split: image
output_type: generate_until
doc_to_visual: !function lmms_eval.tasks.hallusion_bench.evaluate_hb.hb_doc_to_visual
doc_to_text: !function lmms_eval.tasks.hallusion_bench.evaluate_hb.hb_doc_to_text
doc_to_target: gt_answer
process_results: !function lmms_eval.tasks.hallusion_bench.evaluate_hb.hb_process_results
lmms_eval_specific_kwargs:
  default:
    post_prompt: "\nAnswer yes or no."
generation_kwargs:
  max_new_tokens: 16
metric_list:
  - metric: aAcc
    aggregation: !function lmms_eval.tasks.hallusion_bench.evaluate_hb.hb_aggregation_result_aAcc_intern
    higher_is_better: true
  - metric: qAcc
    aggregation: !function lmms_eval.tasks.hallusion_bench.evaluate_hb.hb_aggregation_result_qAcc_intern
    higher_is_better: true
  - metric: fAcc
    aggregation: !function lmms_eval.tasks.hallusion_bench.evaluate_hb.hb_aggregation_result_fAcc_intern
    higher_is_better: true
