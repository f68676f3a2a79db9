# wandb sweep benchmark/sweeps/ppo_atari.yaml, then wandb agent from the repository's root. See docs/sweeps.md.
program: ppo_atari.py
method: bayes
metric:
  name: eval/return_mean
  goal: maximize
parameters:
  env_id:
    value: BreakoutNoFrameskip-v4
  preset:
    value: fast
  learning_rate:
    distribution: log_uniform_values
    min: 1.0e-4
    max: 1.0e-3
  gamma:
    values: [0.97, 0.98, 0.99]
  num_steps:
    values: [16, 32, 64]
  gae_lambda:
    distribution: uniform
    min: 0.8
    max: 1.0
  ent_coef:
    distribution: log_uniform_values
    min: 5.0e-3
    max: 5.0e-2
  update_epochs:
    values: [2, 3, 4]
  clip_coef:
    values: [0.05, 0.1, 0.2]
