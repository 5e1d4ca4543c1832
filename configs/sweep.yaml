# A W&B sweep. my.yaml is your own config: a recipe's keys, your photos and prompts.
#
#   wandb sweep --project dreambooth configs/sweep.yaml
#   wandb agent --forward-signals ENTITY/dreambooth/SWEEP_ID
#
# Each trial trains in OUTPUT_DIR/trial-ID. All share the class images and the latent cache.
method: bayes
metric:
  name: val/best_score
  goal: maximize
early_terminate:
  type: hyperband
  min_iter: 3 # Counted in validations.
  eta: 2
parameters:
  model.learning_rate: {distribution: log_uniform_values, min: 2.0e-5, max: 1.0e-3}
  model.lora_rank: {values: [4, 8, 16, 32]}
  model.train_text_encoder: {values: [true, false]}
  model.prior_loss_weight: {values: [0.25, 0.5, 1.0]}
  model.min_snr_gamma: {values: [null, 5]}
command:
  - lit-dreambooth
  - fit
  - --validation.every=100
  - --validation.max_share=1 # Early termination compares trials at equal numbers of validations.
  - --wandb.log_model=false
  - --config=my.yaml
  - ${args}
