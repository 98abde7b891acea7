fn main() -> std::process::ExitCode {
    offramp_function::sweeper()
}
