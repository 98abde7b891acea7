/// A sweep makes and drops several small strings for every node and pod.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    offramp_function::sweeper()
}
