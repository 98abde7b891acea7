//! A relay that makes a server on loopback seem to be across a network.

use std::time::Duration;

use anyhow::Result;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::mpsc,
    time::{Instant, sleep_until},
};

use crate::sync::Task;

/// Returns the port on which `port` answers a `round_trip` later.
pub async fn relay(port: u16, round_trip: Duration) -> Result<(u16, Task)> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let own_port = listener.local_addr()?.port();
    let accept = async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(async move {
                let server = TcpStream::connect(("127.0.0.1", port)).await?;
                client.set_nodelay(true).and(server.set_nodelay(true))?;
                let ((from_client, to_client), (from_server, to_server)) =
                    (client.into_split(), server.into_split());
                tokio::join!(
                    carry(from_client, to_server, round_trip / 2),
                    carry(from_server, to_client, round_trip / 2)
                );
                anyhow::Ok(())
            });
        }
    };
    Ok((own_port, Task::spawn(accept)))
}

/// Bytes are delayed side by side, as on a wire, and do not queue behind each other's delay.
async fn carry(mut from: OwnedReadHalf, mut to: OwnedWriteHalf, delay: Duration) {
    let (sender, mut on_the_wire) = mpsc::unbounded_channel();
    let read = async move {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = from.read(&mut buffer).await
            && sender.send((Instant::now() + delay, buffer[..length].to_vec())).is_ok()
        {}
    };
    let write = async move {
        while let Some((due, bytes)) = on_the_wire.recv().await {
            sleep_until(due).await;
            if to.write_all(&bytes).await.is_err() {
                return;
            }
        }
    };
    tokio::join!(read, write);
}
