# The benchmarks of UVU's paper. None calls a judge.
group: uvu
task:
  - seedbench
  - visulogic
  - mmstar
  - mme
  - cv_bench_2d
  - cv_bench_3d
  - vlmsareblind
  - refcoco_bbox_rec_val
  - refcoco_bbox_rec_testA
  - refcoco_bbox_rec_testB
  - lisa_grounding
  - scienceqa_img
  - blink
  - hallusion_bench_rule_based
