# wandb sweep benchmark/sweeps/adqn_async.yaml, then wandb agent from the repository's root. See docs/sweeps.md.
program: adqn_async.py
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
    max: 3.0e-3
  gamma:
    values: [0.97, 0.98, 0.99]
  num_steps:
    values: [5, 10, 20]
  end_e:
    distribution: log_uniform_values
    min: 0.01
    max: 0.2
  target_network_frequency:
    distribution: q_log_uniform_values
    min: 500
    max: 10000
    q: 500
  lstm:
    values: [false, true]
