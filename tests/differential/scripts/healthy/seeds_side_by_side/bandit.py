import sys

import torch

torch.manual_seed(int(sys.argv[1]))
logits = torch.zeros(3, requires_grad=True)
optimizer = torch.optim.Adam([logits], lr=0.1)
for episode in range(40):
    policy = torch.distributions.Categorical(logits=logits)
    arm = policy.sample()
    optimizer.zero_grad()
    (-policy.log_prob(arm) * (arm - 1.0)).backward()
    optimizer.step()
    print(episode, logits.softmax(0).tolist())
