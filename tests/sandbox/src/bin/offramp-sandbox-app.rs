//! The one program of the one image that real hosts have: a web server, or with no argument the pause container.

use std::{process::ExitCode, time::Duration};

use clap::Parser;
use tokio::{
    io::{self, AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    signal::unix::{SignalKind, signal},
    task::JoinSet,
    time::sleep,
};

const WORK: Duration = Duration::from_millis(50);

#[derive(Parser)]
struct Options {
    /// Listen on port 8080 after this many seconds
    #[arg(long)]
    listen_after: Option<u64>,
    /// On SIGTERM, drop the open requests instead of finishing them
    #[arg(long)]
    exit_at_once: bool,
    /// Crash after this many seconds, on any node but the good one
    #[arg(long)]
    crash_after: Option<u64>,
    #[arg(long)]
    good_node: Option<String>,
    /// The node that it runs on
    #[arg(long, env = "NODE")]
    node: Option<String>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> io::Result<ExitCode> {
    let options = Options::parse();
    let (mut terminate, mut requests) = (signal(SignalKind::terminate())?, JoinSet::new());
    tokio::select! {
        result = serve(options.listen_after, &mut requests) => result?,
        () = after(options.crash_after.filter(|_| options.node != options.good_node)) => return Ok(ExitCode::FAILURE),
        _ = terminate.recv() => {}
    }
    if !options.exit_at_once {
        requests.join_all().await;
    }
    Ok(ExitCode::SUCCESS)
}

async fn after(seconds: Option<u64>) {
    sleep(seconds.map_or(Duration::MAX, Duration::from_secs)).await;
}

async fn serve(delay: Option<u64>, requests: &mut JoinSet<io::Result<()>>) -> io::Result<()> {
    after(delay).await;
    let listener = TcpListener::bind("0.0.0.0:8080").await?;
    loop {
        requests.spawn(answer(listener.accept().await?.0));
        while requests.try_join_next().is_some() {}
    }
}

async fn answer(mut peer: TcpStream) -> io::Result<()> {
    if peer.read(&mut [0; 2048]).await? > 0 {
        sleep(WORK).await;
        peer.write_all(b"HTTP/1.0 200 OK\r\nContent-Length: 0\r\n\r\n").await?;
    }
    Ok(())
}
