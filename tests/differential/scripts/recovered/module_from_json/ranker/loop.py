import fault
import torch


def train(work_dir, lr, iterations, save_every):
    torch.manual_seed(0)
    better, worse = torch.randn(2, iterations, 8, 4)
    score = torch.nn.Linear(4, 1)
    optimizer = torch.optim.Adamax(score.parameters(), lr)
    latest, done = work_dir / "latest.pt", 0
    if latest.exists():
        state = torch.load(latest)
        score.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["step"]
    for i in range(done, iterations):
        if i == 27:
            fault.throw(RuntimeError("CUDA error: unspecified launch failure"))
        optimizer.zero_grad()
        torch.nn.functional.softplus(score(worse[i]) - score(better[i])).mean().backward()
        optimizer.step()
        if (i + 1) % save_every == 0:
            name = f"iter_{i + 1}.pt"
            torch.save(
                {"model": score.state_dict(), "optimizer": optimizer.state_dict(), "step": i + 1}, work_dir / name
            )
            latest.unlink(missing_ok=True)
            latest.symlink_to(name)
            print("saved", name)
