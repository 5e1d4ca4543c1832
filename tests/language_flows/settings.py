SGD = {"model.optimizer": "sgd", "model.learning_rate": 0.3, "model.max_grad_norm": 0.3, "trainer.max_steps": 3}
LORA = {"model.lora_rank": 2, "model.lora_alpha": 5}
RECIPES = {"full": {}, "lora": LORA, "int8": {**LORA, "model.quantize": "int8"}}
SHOWN = {"samples.prompts": ["a sks thing"], "samples.steps": 2}
LAST_WEIGHTS = "checkpoints/step-00000003/weights.safetensors"
