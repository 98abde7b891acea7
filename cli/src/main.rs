fn main() -> std::process::ExitCode {
    offramp::run()
}
