//! The drill's launch template. It is a new one, as a new version of the group's own would change what that launches.

use aws_sdk_ec2::types::{
    InstanceType, LaunchTemplateBlockDeviceMapping, LaunchTemplateBlockDeviceMappingRequest,
    LaunchTemplateEbsBlockDeviceRequest, LaunchTemplateIamInstanceProfileSpecificationRequest,
    LaunchTemplateInstanceMetadataOptionsRequest, LaunchTemplateInstanceNetworkInterfaceSpecificationRequest,
    LaunchTemplatePrivateDnsNameOptionsRequest, LaunchTemplateTagSpecificationRequest,
    RequestLaunchTemplateData, ResponseLaunchTemplateData,
};

/// Whether a tag is copied. The others are AWS's own, or would hand the copy to Cluster Autoscaler, EKS or eksctl.
pub fn is_copied(key: &str) -> bool {
    !(key.starts_with("aws:") || key.contains("cluster-autoscaler") || key.ends_with("nodegroup-name"))
}

/// Copies what a node needs to join, and what an SCP commonly demands. Spot, Capacity Reservations, placement and
/// termination protection are left out, so the instances take nothing that is scarce and can always be removed.
pub fn copy_of(
    from: ResponseLaunchTemplateData,
    instance_type: &str,
    user_data: String,
) -> RequestLaunchTemplateData {
    let profile = from.iam_instance_profile.map(|it| {
        let name = it.name.filter(|_| it.arn.is_none());
        LaunchTemplateIamInstanceProfileSpecificationRequest::builder().set_arn(it.arn).set_name(name).build()
    });
    let interfaces = from.network_interfaces.map(|all| {
        let primary = all.into_iter().filter(|it| {
            it.device_index.unwrap_or_default() == 0 && it.network_card_index.unwrap_or_default() == 0
        });
        Vec::from_iter(primary.map(|it| {
            LaunchTemplateInstanceNetworkInterfaceSpecificationRequest::builder()
                .device_index(0)
                .delete_on_termination(true)
                .set_groups(it.groups)
                .set_associate_public_ip_address(it.associate_public_ip_address)
                .set_ipv6_address_count(it.ipv6_address_count)
                .build()
        }))
    });
    let metadata = from.metadata_options.map(|it| {
        LaunchTemplateInstanceMetadataOptionsRequest::builder()
            .set_http_endpoint(it.http_endpoint)
            .set_http_protocol_ipv6(it.http_protocol_ipv6)
            .set_http_put_response_hop_limit(it.http_put_response_hop_limit)
            .set_http_tokens(it.http_tokens)
            .set_instance_metadata_tags(it.instance_metadata_tags)
            .build()
    });
    let host_names = from.private_dns_name_options.map(|it| {
        LaunchTemplatePrivateDnsNameOptionsRequest::builder()
            .set_hostname_type(it.hostname_type)
            .set_enable_resource_name_dns_a_record(it.enable_resource_name_dns_a_record)
            .set_enable_resource_name_dns_aaaa_record(it.enable_resource_name_dns_aaaa_record)
            .build()
    });
    let tags = from.tag_specifications.into_iter().flatten().filter_map(|it| {
        let tags = Vec::from_iter(it.tags?.into_iter().filter(|tag| tag.key().is_some_and(is_copied)));
        let request = LaunchTemplateTagSpecificationRequest::builder().set_resource_type(it.resource_type);
        (!tags.is_empty()).then(|| request.set_tags(Some(tags)).build())
    });
    let tags = Vec::from_iter(tags);
    RequestLaunchTemplateData::builder()
        .set_image_id(from.image_id)
        .instance_type(InstanceType::from(instance_type))
        .user_data(user_data)
        .set_iam_instance_profile(profile)
        .set_security_group_ids(from.security_group_ids)
        .set_network_interfaces(interfaces)
        .set_block_device_mappings(
            from.block_device_mappings.map(|all| all.into_iter().map(device).collect()),
        )
        .set_ebs_optimized(from.ebs_optimized)
        .set_metadata_options(metadata)
        .set_private_dns_name_options(host_names)
        .set_tag_specifications((!tags.is_empty()).then_some(tags))
        .build()
}

fn device(from: LaunchTemplateBlockDeviceMapping) -> LaunchTemplateBlockDeviceMappingRequest {
    let volume = from.ebs.map(|it| {
        LaunchTemplateEbsBlockDeviceRequest::builder()
            .delete_on_termination(true)
            .set_encrypted(it.encrypted)
            .set_kms_key_id(it.kms_key_id)
            .set_snapshot_id(it.snapshot_id)
            .set_volume_size(it.volume_size)
            .set_volume_type(it.volume_type)
            .set_iops(it.iops)
            .set_throughput(it.throughput)
            .build()
    });
    LaunchTemplateBlockDeviceMappingRequest::builder()
        .set_device_name(from.device_name)
        .set_virtual_name(from.virtual_name)
        .set_no_device(from.no_device)
        .set_ebs(volume)
        .build()
}

#[cfg(test)]
mod tests {
    use aws_sdk_ec2::types::{
        LaunchTemplateEbsBlockDevice, LaunchTemplateInstanceMarketOptions, LaunchTemplateTagSpecification,
        Tag,
    };

    use super::*;

    #[test]
    fn the_copy_can_be_removed_whole_and_belongs_to_no_autoscaler() {
        let kept =
            LaunchTemplateEbsBlockDevice::builder().delete_on_termination(false).kms_key_id("key").build();
        let keys = ["team", "eks:nodegroup-name", "k8s.io/cluster-autoscaler/enabled", "eks:cluster-name"];
        let tags = keys.map(|key| Tag::builder().key(key).build());
        let theirs = ResponseLaunchTemplateData::builder()
            .disable_api_termination(true)
            .instance_market_options(LaunchTemplateInstanceMarketOptions::builder().build())
            .block_device_mappings(LaunchTemplateBlockDeviceMapping::builder().ebs(kept).build())
            .tag_specifications(
                LaunchTemplateTagSpecification::builder().set_tags(Some(tags.into())).build(),
            );
        let copy = copy_of(theirs.build(), "m7i.large", String::new());
        assert!(copy.disable_api_termination.is_none() && copy.instance_market_options.is_none());
        let volume = copy.block_device_mappings()[0].ebs().unwrap();
        assert_eq!((volume.delete_on_termination, volume.kms_key_id()), (Some(true), Some("key")));
        let keys = Vec::from_iter(copy.tag_specifications()[0].tags().iter().flat_map(Tag::key));
        assert_eq!(keys, ["team", "eks:cluster-name"]);
    }
}
