# The benchmarks of HaploVL's paper. None calls a judge.
group: haplovl
task:
  - seedbench
  - pope
  - ai2d
  - realworldqa
  - mmmu_val
  - mmbench_en_dev_static
  - mmstar
  - vqav2_val
  - gqa
  - scienceqa_img
  - mmvp
