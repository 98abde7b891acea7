package main

import (
	"context"
	"encoding/xml"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
)

// ec2 speaks EC2's protocol to the sandbox, which knows a caller by its key and checks no signature.
type ec2 struct {
	endpoint, region, key string
}

type instance struct {
	ID    string `xml:"instanceId"`
	Image string `xml:"imageId"`
	Zone  string `xml:"placement>availabilityZone"`
}

func (e ec2) call(ctx context.Context, action string, form url.Values, answer any) error {
	form.Set("Action", action)
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, e.endpoint, strings.NewReader(form.Encode()))
	if err != nil {
		return err
	}
	request.Header.Set("Authorization", fmt.Sprintf("AWS4-HMAC-SHA256 Credential=%s/20000101/%s/ec2/aws4_request", e.key, e.region))
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err != nil {
		return err
	}
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("%s: %s", action, body)
	}
	return xml.Unmarshal(body, answer)
}

func (e ec2) run(ctx context.Context, image, zone string, tags map[string]string) (instance, error) {
	form := url.Values{"ImageId": {image}, "Placement.AvailabilityZone": {zone}}
	number := 0
	for key, value := range tags {
		number++
		form.Set(fmt.Sprintf("TagSpecification.1.Tag.%d.Key", number), key)
		form.Set(fmt.Sprintf("TagSpecification.1.Tag.%d.Value", number), value)
	}
	var answer struct {
		Instance instance `xml:"instancesSet>item"`
	}
	err := e.call(ctx, "RunInstances", form, &answer)
	return answer.Instance, err
}

// describe returns the instances that pass one filter and are not terminated.
func (e ec2) describe(ctx context.Context, filter, value string) ([]instance, error) {
	form := url.Values{"Filter.1.Name": {filter}, "Filter.1.Value.1": {value}, "Filter.2.Name": {"instance-state-name"}}
	for i, state := range []string{"pending", "running", "stopping", "stopped", "shutting-down"} {
		form.Set(fmt.Sprintf("Filter.2.Value.%d", i+1), state)
	}
	var answer struct {
		Instances []instance `xml:"reservationSet>item>instancesSet>item"`
	}
	err := e.call(ctx, "DescribeInstances", form, &answer)
	return answer.Instances, err
}

func (e ec2) terminate(ctx context.Context, id string) error {
	return e.call(ctx, "TerminateInstances", url.Values{"InstanceId.1": {id}}, &struct{}{})
}
