# Workers start in the folder where `make run` runs, so these paths are from the top of the checkout.
name: count
gpus: 8
accelerator: {models: [B200]}
command: [.venv/bin/python, deploy/examples/tutorial/count.py]
